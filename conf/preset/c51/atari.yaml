defaults:
  - /preset/dqn/atari
  - _self_
algo:
  lr: 0.00025
  optimizer_eps: 0.0003125
