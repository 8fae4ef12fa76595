# For an env that has no preset. Tuned with scripts/untuned.py.
wrappers:
  normalize_observation:
    scale_free: true
  normalize_reward:
    scale_free: true
algo:
  lr: 0.001
  lr_schedule: linear
