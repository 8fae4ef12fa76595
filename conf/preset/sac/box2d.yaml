total_steps: 300_000
algo:
  lr: 0.0007
  alpha: 0.2
  warmup_steps: 5000
  tau: 0.01
