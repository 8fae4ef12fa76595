algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 8
  gamma: 0.98
  gae_lambda: 0.92
  initial_log_std: {gaussian: -1.0}
