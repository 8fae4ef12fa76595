# For an env that has no preset. Tuned with scripts/untuned.py.
wrappers:
  normalize_observation:
    scale_free: true
  normalize_reward:
    scale_free: true
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 32
  batch_size: 128
  gae_lambda: 0.9
  target_kl: 0.05  # the rate suits few action dimensions, and this reins it in for many
