# Without the entropy bonus, the spread shrinks early and some seeds keep a slow gait.
defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  lr: 0.0006
  horizon: 256
  gamma: 0.97
  gae_lambda: 0.85
  entropy_coef: 0.005
  bounds_coef: 0.01
