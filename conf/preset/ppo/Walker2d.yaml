defaults:
  - /preset/ppo/mujoco
  - _self_
algo:
  lr: 0.0005
  horizon: 256
  initial_log_std: {gaussian: -0.5}
