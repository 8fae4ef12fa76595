defaults:
  - /preset/bc/mujoco
  - _self_
total_steps: 30_000
network:
  hidden: [128, 128]
  layer_norm: true
algo:
  lr: 0.001
  lr_schedule: cosine
  tau: 0.05
