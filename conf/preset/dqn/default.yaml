# For an env that has no preset. Tuned with scripts/untuned.py.
wrappers:
  normalize_observation:
    scale_free: true
  normalize_reward:
    scale_free: true
algo:
  double: true
  n_step: 3
  lr: 0.001
  lr_schedule: linear
  target_every: 250
  epsilon_span: 0.2
  epsilon_final: 0.02
