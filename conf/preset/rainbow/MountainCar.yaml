defaults:
  - /preset/c51/MountainCar
  - _self_
algo:
  epsilon: 0.0
  epsilon_final: 0.0
