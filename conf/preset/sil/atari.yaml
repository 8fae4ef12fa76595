defaults:
  - /preset/a2c/atari
