# Long rollouts keep the cheetah from learning a gait that exploration noise topples.
defaults:
  - /preset/ppo/mujoco
  - _self_
network:
  activation: silu
algo:
  lr: 0.001
  critic_lr: 0.002
  horizon: 256
  gamma: 0.97
  gae_lambda: 0.85
  entropy_coef: 0.003
  squash: true
  initial_log_std: {gaussian: -0.7}
