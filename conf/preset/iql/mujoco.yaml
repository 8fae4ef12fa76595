defaults:
  - /preset/bc/mujoco
  - _self_
total_steps: 30_000
network:
  hidden: [128, 128]
algo:
  lr: 0.001
  actor_lr: 0.001
  tau: 0.01
