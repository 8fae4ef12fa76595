defaults:
  - /preset/a2c/classic_control
  - _self_
algo:
  gsde: true
  initial_log_std: {gsde: -1.5}
  horizon: 64
