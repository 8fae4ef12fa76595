wrappers:
  normalize_observation:
    clip: 10.0
  normalize_reward:
    clip: 10.0
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 256
  gamma: 0.995
  gae_lambda: 0.97
  epochs: 5
  entropy_coef: 0.005
