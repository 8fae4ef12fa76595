defaults:
  - /preset/_algorithm/default
  - _self_
algo:
  double: true
  n_step: 3
  lr: 0.001
  lr_schedule: linear
  loss: squared  # the Huber loss underweights a rare large reward, as clipping would
  target_every: 250
  epsilon_span: 0.2
  epsilon_final: 0.02
  value_min: null
  value_max: null
