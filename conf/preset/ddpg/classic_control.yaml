defaults:
  - /preset/td3/classic_control
