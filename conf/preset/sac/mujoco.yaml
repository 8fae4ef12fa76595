defaults:
  - override /wrappers: none
algo:
  warmup_steps: 5000
