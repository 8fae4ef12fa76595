total_steps: 10_000_000
env:
  reseed_every: 10_000
algo:
  entropy_coef: 0.01
  value_coef: 0.25
eval:
  deterministic: false
