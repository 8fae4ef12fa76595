defaults:
  - /preset/dqn/default
  - _self_
algo:
  quantiles: 25
