defaults:
  - /preset/dqn/MountainCar
  - _self_
algo:
  value_min: -55.0
  value_max: 0.0
