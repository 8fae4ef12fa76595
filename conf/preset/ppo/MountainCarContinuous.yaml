# Independent noise never gets the car up the hill.
defaults:
  - /preset/ppo/classic_control
  - _self_
algo:
  gsde: true
  initial_log_std: {gsde: -1.5}
  horizon: 128
  gamma: 0.999
