total_steps: 300_000
wrappers:
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.001
  lr_schedule: linear
  gamma: 0.95
  horizon: 32
  epochs: 4
eval:
  episodes: 100
  deterministic: false
