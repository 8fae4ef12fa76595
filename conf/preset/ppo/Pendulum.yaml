defaults:
  - /preset/ppo/classic_control
  - _self_
algo:
  gamma: 0.9
  horizon: 128
