defaults:
  - /preset/c51/MountainCar
  - _self_
algo:
  double: true  # dqn's preset turns it off
  epsilon: 0.0
  epsilon_final: 0.0
