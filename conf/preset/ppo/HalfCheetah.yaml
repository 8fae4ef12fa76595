defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  gamma: 0.98
  gae_lambda: 0.92
