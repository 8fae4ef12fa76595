defaults:
  - /preset/ppo/atari
