total_steps: 50_000
network:
  hidden: [128, 128]
algo:
  lr: 0.001
  batch_size: 128
  buffer_size: 100_000
