# Scores differ widely between seeds, so judge a change on many of them.
defaults:
  - /preset/ppo/mujoco
  - _self_
network:
  hidden: [128, 128]
  activation: silu
algo:
  lr: 0.0006
  critic_lr: 0.002
  horizon: 256
  epochs: 8
  gamma: 0.994
  gae_lambda: 0.9
  entropy_coef: 0.005
  entropy_coef_schedule: linear
  squash: true
  initial_log_std: {gaussian: -0.5}
