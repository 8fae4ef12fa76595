# For short episodes that pay only at a goal. Choose it with preset=goals.
total_steps: 30_000
wrappers:
  normalize_observation: {}
  normalize_reward: {}
network:
  hidden: [256]
algo:
  her: true
  lr: 0.001
  gamma: 0.9
  batch_size: 128
  updates_per_step: 0.5
  target_every: 250
  double: true
  loss: squared
  epsilon_span: 0.2
  epsilon_final: 0.1
eval:
  episodes: 100
