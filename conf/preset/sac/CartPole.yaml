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
  lr: 0.0002  # a slow actor does not settle on drifting off the track
  critic_lr: 0.003
  lr_schedule: linear
  horizon: 4
  updates_per_step: 0.25
  gamma: 0.995
  tau: 0.1
  n_step: 16
  alpha: 2.0
  learn_alpha: false  # a learned alpha overshoots here, and the cart then drifts off the track
