defaults:
  - /preset/ppo/mpe
  - _self_
total_steps: 2_000_000
