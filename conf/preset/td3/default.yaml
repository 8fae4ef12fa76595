defaults:
  - /preset/_algorithm/default
  - _self_
algo:
  lr: 0.001
  tau: 0.02
  warmup_steps: 500
  bounds_coef: 0.1
