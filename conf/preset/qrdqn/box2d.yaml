defaults:
  - /preset/dqn/box2d
  - _self_
algo:
  quantiles: 50
