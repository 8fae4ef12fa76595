defaults:
  - /preset/sac/classic_control
  - _self_
total_steps: 60_000
env:
  num_envs: 4
algo:
  lr_schedule: linear
  horizon: 4
  updates_per_step: 0.25
  tau: 0.02
  n_step: 3
