defaults:
  - /preset/dqn/atari
  - _self_
algo:
  lr: 0.00005
  optimizer_eps: 0.0003125
