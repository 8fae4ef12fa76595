# For short episodes that pay only at a goal, such as Gymnasium-Robotics'. Choose it with preset=goals.
total_steps: 20_000
wrappers:
  normalize_observation: {}
  normalize_reward: {}
algo:
  her: true
  alpha: 0.02
  lr: 0.001
  gamma: 0.95
eval:
  episodes: 100
