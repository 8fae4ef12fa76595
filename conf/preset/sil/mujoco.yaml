defaults:
  - /preset/a2c/mujoco
