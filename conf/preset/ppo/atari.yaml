total_steps: 10_000_000
env:
  num_envs: 8
  reseed_every: 10_000
algo:
  lr: 0.00025
  lr_schedule: linear
  epochs: 4
  clip_range: 0.1
  entropy_coef: 0.01
eval:
  deterministic: false
