# Its strokes pay off slowly.
defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  gamma: 0.9999
  gae_lambda: 0.98
