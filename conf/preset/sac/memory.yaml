# For a small, partially observed task. Choose it with preset=memory.
defaults:
  - override /network: gru
total_steps: 60_000
network:
  hidden: [64, 64]
  layer_norm: true
  memory:
    size: 32
    action_embedding: 8
    sequence_length: 4
    burn_in: 3
wrappers:
  last_reward: {}
  normalize_reward: {}
  normalize_observation:
    clip: 10.0
algo:
  lr: 0.001
  lr_schedule: linear
  gamma: 0.97
  n_step: 3
  tau: 0.02
  horizon: 4
  warmup_steps: 5000
  updates_per_step: 0.5
  alpha: 0.02
