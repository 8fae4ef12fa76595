defaults:
  - /preset/_algorithm/default
  - _self_
algo:
  lr: 0.001
  lr_schedule: cosine
  tau: 0.02
network:
  layer_norm: true  # without it, the critics overrate actions that narrow data does not show
