defaults:
  - /preset/ppo/classic_control
  - _self_
total_steps: 1_000_000
algo:
  horizon: 16
  epochs: 4
  batch_size: 64
  gae_lambda: 0.98
  lr: 0.0003
