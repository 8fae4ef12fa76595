total_steps: 200_000
wrappers:
  normalize_observation:
    clip: 10.0
  normalize_reward:
    clip: 10.0
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 64
  gae_lambda: 0.94
