# Independent noise never gets the car up the hill.
defaults:
  - /preset/td3/classic_control
  - _self_
algo:
  noise: ou
  noise_sigma: 0.5
  warmup_steps: 100
