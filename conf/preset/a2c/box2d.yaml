wrappers:
  normalize_observation:
    clip: 10.0
  normalize_reward:
    clip: 10.0
algo:
  lr_schedule: linear
  horizon: 8
  gamma: 0.995
  gae_lambda: 0.95
