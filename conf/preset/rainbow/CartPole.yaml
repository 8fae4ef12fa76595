defaults:
  - /preset/c51/CartPole
  - _self_
network:
  hidden: [64, 64]
wrappers:
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.002
  gamma: 0.995
  n_step: 16
  target_every: 100
  value_max: 210.0
  noisy_sigma: 0.2
  epsilon: 0.0
  epsilon_final: 0.0
