env:
  num_envs: 16
network:
  hidden: [64, 64]
wrappers:
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.001
  lr_schedule: linear
  gamma: 0.9
  n_step: 3
  horizon: 5
  updates_per_step: 0.02
  target_every: 4000
  epsilon_span: 0.2
eval:
  episodes: 200
