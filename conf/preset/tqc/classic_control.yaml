defaults:
  - /preset/sac/classic_control
