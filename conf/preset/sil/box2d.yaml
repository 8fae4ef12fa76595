defaults:
  - /preset/a2c/box2d
