defaults:
  - /preset/sac/mujoco
