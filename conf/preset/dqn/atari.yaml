total_steps: 10_000_000
env:
  num_envs: 4
  reseed_every: 10_000
algo:
  lr: 0.0001
  optimizer_eps: 0.00015
  horizon: 1
  batch_size: 32
  buffer_size: 1_000_000
  warmup_steps: 20_000
  target_every: 8000
  epsilon_final: 0.01
