defaults:
  - /preset/c51/goals
  - _self_
algo:
  epsilon_final: 0.0
