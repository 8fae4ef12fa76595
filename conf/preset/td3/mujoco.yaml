defaults:
  - override /wrappers: none
algo:
  warmup_steps: 10_000
