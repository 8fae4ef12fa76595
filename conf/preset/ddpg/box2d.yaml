defaults:
  - /preset/td3/box2d
