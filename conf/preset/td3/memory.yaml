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
    # TD3 needs longer sequences than SAC, or it can forget the task after learning it.
    sequence_length: 8
    burn_in: 8
wrappers:
  last_reward: {}
  normalize_reward: {}
  normalize_observation:
    clip: 10.0
algo:
  # A faster actor saturates before the hidden state is of any use, and then sees only its own constant action.
  lr: 0.0002
  critic_lr: 0.0015
  random_steps: 10_000
  lr_schedule: linear
  gamma: 0.97
  n_step: 3
  tau: 0.02
  horizon: 4
  warmup_steps: 5000
  updates_per_step: 0.4
  noise_sigma: 0.3
