total_steps: 100_000
env:
  num_envs: 8
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 32
  gamma: 0.98
  gae_lambda: 0.8
  clip_range_schedule: linear
