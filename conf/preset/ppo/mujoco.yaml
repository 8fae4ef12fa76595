env:
  num_envs: 16
algo:
  lr_schedule: linear
  initial_log_std: {gaussian: -1.0}
  recompute_advantage: true
