defaults:
  - /preset/dqn/classic_control
  - _self_
algo:
  quantiles: 25
