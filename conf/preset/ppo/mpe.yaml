env:
  num_envs: 80
wrappers:
  normalize_observation:
    clip: 10.0
  normalize_reward:
    clip: 10.0
algo:
  lr: 0.002
  lr_schedule: linear
  horizon: 25
  batch_size: 250
  epochs: 5
  gamma: 0.9
  gae_lambda: 0.8
  entropy_coef: 0.02
  entropy_coef_schedule: linear
eval:
  episodes: 200
