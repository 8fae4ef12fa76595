defaults:
  - override /wrappers: none
total_steps: 10_000
wrappers:
  normalize_observation:
    clip: 10.0
