# Its seeds differ widely, so judge a change on many.
defaults:
  - /preset/ppo/mujoco
  - _self_
network:
  activation: silu
algo:
  lr: 0.0008
  critic_lr: 0.002
  gamma: 0.994
  gae_lambda: 0.9
  entropy_coef: 0.003
  squash: true
  initial_log_std: {gaussian: -0.5}
