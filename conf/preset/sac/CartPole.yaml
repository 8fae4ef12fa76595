defaults:
  - /preset/sac/classic_control
  - _self_
total_steps: 60_000
env:
  num_envs: 4
wrappers:
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.002
  lr_schedule: linear
  horizon: 4
  updates_per_step: 0.25
  tau: 0.05
  n_step: 5
  alpha: 0.5
  learn_alpha: false  # a learned one overshoots here, and the cart then drifts off the track
