defaults:
  - /preset/dqn/goals
  - _self_
algo:
  value_min: null
  value_max: null
