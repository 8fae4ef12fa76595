defaults:
  - /preset/dqn/CartPole
  - _self_
algo:
  lr: 0.002
  optimizer_eps: 1.0e-8
  quantiles: 10
