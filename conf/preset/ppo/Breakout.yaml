# Tuned to learn early, within what a CPU can run. preset=atari has the published values.
defaults:
  - /preset/ppo/atari
  - _self_
algo:
  lr: 0.0008
  clip_range: 0.2
  epochs: 3
  batch_size: 128
  gamma: 0.98
  gae_lambda: 0.9
  entropy_coef: 0.02  # keeps the policy from parking the paddle in a corner
