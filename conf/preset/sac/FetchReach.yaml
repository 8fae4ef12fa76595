defaults:
  - /preset/sac/goals
  - _self_
network:
  hidden: [64, 64]
eval:
  metric: success_rate
