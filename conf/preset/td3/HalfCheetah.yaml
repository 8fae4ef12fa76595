# An untrained actor throws the cheetah on its back, where it can stay. So the actor first learns from random steps.
defaults:
  - override /wrappers: none
network:
  hidden: [128, 128]
  activation: elu
wrappers:
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.0015
  lr_schedule: linear
  lr_final: 0.0003
  batch_size: 128
  gamma: 0.98
  tau: 0.02
  random_steps: 8000
  noise_sigma: 0.15
  target_noise: 0.1
