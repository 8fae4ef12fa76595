# A stroke pays off slowly, so gamma is close to 1.
defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  gamma: 0.9999
  gae_lambda: 0.98
