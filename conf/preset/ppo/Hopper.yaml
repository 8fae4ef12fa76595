# With the values of preset=mujoco it can stall at a few hops.
defaults:
  - /preset/ppo/Walker2d
  - _self_
algo:
  gamma: 0.995
  gae_lambda: 0.97
