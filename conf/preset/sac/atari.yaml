total_steps: 5_000_000
env:
  num_envs: 4
  reseed_every: 10_000
network:
  hidden: [512]
algo:
  optimizer_eps: 0.0001
  alpha: 0.05
  batch_size: 64
  warmup_steps: 20_000
  updates_per_step: 0.25
  n_step: 3
