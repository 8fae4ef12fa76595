defaults:
  - /preset/td7/classic_control
  - _self_
total_steps: 20_000
algo:
  gamma: 0.98
