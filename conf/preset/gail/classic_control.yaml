defaults:
  - /preset/ppo/classic_control
