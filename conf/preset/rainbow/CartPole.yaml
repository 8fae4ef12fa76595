defaults:
  - /preset/c51/CartPole
  - _self_
algo:
  epsilon: 0.0
  epsilon_final: 0.0
