total_steps: 50_000
network:
  hidden: [64, 64]
algo:
  lr: 0.001
  batch_size: 128
  buffer_size: 100_000
  warmup_steps: 1000
  embedding_size: 64
  target_every: 100
  policy_checkpoints: false  # a return here says more about the start than about the policy
