defaults:
  - /preset/ppo/board
  - _self_
