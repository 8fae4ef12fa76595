total_steps: 300_000
algo:
  lr: 0.001
  gamma: 0.98
  warmup_steps: 10_000
