defaults:
  - /preset/td3/mujoco
