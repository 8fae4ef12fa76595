total_steps: 100_000
env:
  num_envs: 4
network:
  hidden: [128, 128]
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 4
  batch_size: 128
  updates_per_step: 0.25
  target_every: 250
  double: true
  n_step: 3
  epsilon_span: 0.2
  epsilon_final: 0.02
