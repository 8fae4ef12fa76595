defaults:
  - /preset/dqn/CartPole
  - _self_
total_steps: 160_000
algo:
  lr: 0.001
  optimizer_eps: 1.0e-8
  quantiles: 10
