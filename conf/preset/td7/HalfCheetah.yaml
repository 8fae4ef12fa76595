# Networks this narrow train on a CPU.
defaults:
  - override /wrappers: none
network:
  hidden: [128, 128]
algo:
  lr: 0.001
  gamma: 0.98
  warmup_steps: 5000
  embedding_size: 128
  target_every: 100
