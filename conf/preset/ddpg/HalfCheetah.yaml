defaults:
  - override /wrappers: none
wrappers:
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.001
  gamma: 0.98
  tau: 0.01
  warmup_steps: 5000
