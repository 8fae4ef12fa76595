defaults:
  - /preset/ppo/box2d
