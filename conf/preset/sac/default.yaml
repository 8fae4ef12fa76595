# For an env that has no preset. Tuned with scripts/untuned.py.
wrappers:
  normalize_observation:
    scale_free: true
  normalize_reward:
    scale_free: true
algo:
  alpha: 0.02  # normalised rewards are small, and from 1 it would take thousands of steps to fall
  lr: 0.001
  tau: 0.02
  warmup_steps: 500
