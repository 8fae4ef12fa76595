defaults:
  - /preset/dqn/box2d
  - _self_
algo:
  value_min: -200.0
  value_max: 200.0
