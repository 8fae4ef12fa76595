defaults:
  - /preset/_algorithm/default
  - _self_
env:
  num_envs: 16
algo:
  lr: 0.001
  horizon: auto
  batch_size: auto
  epochs: 4
  epsilon_span: 0.2
