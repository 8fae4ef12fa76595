defaults:
  - /preset/dqn/classic_control
  - _self_
total_steps: 200_000
wrappers:
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.002
  buffer_size: 50_000
  n_step: 4
  target_every: 400
