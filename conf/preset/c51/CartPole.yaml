defaults:
  - /preset/dqn/CartPole
  - _self_
algo:
  value_min: 0.0
  value_max: 110.0
