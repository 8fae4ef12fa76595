defaults:
  - /preset/_algorithm/default
  - _self_
network:
  activation: silu
algo:
  lr: 0.0007
  critic_lr: 0.002
  lr_schedule: linear
  horizon: auto
  batch_size: auto
  gae_lambda: 0.92
  target_kl: 0.05
