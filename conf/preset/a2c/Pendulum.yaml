defaults:
  - /preset/a2c/classic_control
  - _self_
algo:
  gamma: 0.9
  gae_lambda: 0.9
