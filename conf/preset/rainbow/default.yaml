defaults:
  - /preset/c51/default
  - _self_
algo:
  epsilon_final: 0.0
