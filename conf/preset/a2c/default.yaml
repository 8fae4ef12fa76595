# A2C takes one gradient step for each rollout, so it needs small rollouts, a fast critic and a lower gamma than PPO.
defaults:
  - /preset/_algorithm/default
  - _self_
env:
  num_envs: 8
network:
  activation: silu
algo:
  lr: 0.0007
  critic_lr: 0.004
  entropy_coef: 0.003
  lr_schedule: linear
  max_grad_norm: null  # in so small a rollout, clipping the gradient would clip a rare large reward
  horizon: auto
  value_coef: auto
  gamma: 0.97
  gae_lambda: 0.9
  initial_log_std: {gaussian: -0.5}
