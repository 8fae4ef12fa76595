defaults:
  - /preset/sac/box2d
