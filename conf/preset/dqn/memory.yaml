# For a small, partially observed task. Choose it with preset=memory.
defaults:
  - /preset/dqn/classic_control
  - override /network: gru
  - _self_
total_steps: 200_000
env:
  num_envs: 8
network:
  hidden: [64]
  memory:
    size: 32
    action_embedding: 8
    sequence_length: 8
    burn_in: 4
wrappers:
  normalize_reward: {}
  normalize_observation:
    clip: 10.0
algo:
  batch_size: 256
  updates_per_step: 0.0625
  target_every: 1000
  n_step: 5
  value_rescaling: true
