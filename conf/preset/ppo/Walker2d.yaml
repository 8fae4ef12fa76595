# With a shorter discount or no entropy bonus, some seeds end with a fast gait that falls.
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
