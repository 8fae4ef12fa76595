defaults:
  - /preset/td3bc/default
  - _self_
total_steps: 20_000
