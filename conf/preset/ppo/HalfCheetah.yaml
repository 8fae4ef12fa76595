defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  lr: 0.0006
  horizon: 256
  gamma: 0.98
  gae_lambda: 0.92
