# It scales rewards itself.
wrappers:
  normalize_observation: {}
algo:
  lr: 0.001
  lr_final: 0.0005
  n_step: 3
  warmup_steps: 1000
