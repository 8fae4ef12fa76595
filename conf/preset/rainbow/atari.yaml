defaults:
  - /preset/dqn/atari
  - _self_
algo:
  lr: 6.25e-05
  priority_alpha: 0.5
  epsilon_final: 0.0
