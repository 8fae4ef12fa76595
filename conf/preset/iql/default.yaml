defaults:
  - /preset/_algorithm/default
  - _self_
algo:
  lr: 0.001
  actor_lr: 0.001
  tau: 0.02
  return_range: null
