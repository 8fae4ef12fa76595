defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  gamma: 0.98
  gae_lambda: 0.92
  discriminator_lr: 0.001
  discriminator_batch_size: 256
  gradient_penalty_coef: 0.1
