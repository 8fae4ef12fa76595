defaults:
  - /preset/dqn/classic_control
  - _self_
algo:
  value_min: -100.0
  value_max: 100.0
