defaults:
  - /preset/_algorithm/default
  - _self_
algo:
  alpha: 0.02  # normalised rewards are small, and from 1 alpha would take thousands of steps to fall
  lr: 0.001
  tau: 0.02
  warmup_steps: 500
