defaults:
  - /preset/_algorithm/default
  - _self_
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: auto
  gae_lambda: 0.9
