defaults:
  - /preset/a2c/classic_control
