# Little noise and a slow actor keep the cheetah from falling over early, and then learning to travel on its back.
defaults:
  - /preset/a2c/mujoco
  - _self_
algo:
  lr: 0.0003
  critic_lr: 0.002
  critic_max_grad_norm: 0.5
  normalize_advantage: true
  initial_log_std: {gaussian: -2.0}
