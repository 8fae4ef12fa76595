defaults:
  - /preset/c51/memory
  - _self_
algo:
  epsilon_final: 0.0
