defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  lr: 0.0006
  horizon: 256
  discriminator_lr: 0.001
  discriminator_batch_size: 256
  gradient_penalty_coef: 5.0  # with less, the discriminator wins and the reward stays near zero
