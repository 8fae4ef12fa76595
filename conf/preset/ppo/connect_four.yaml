defaults:
  - /preset/ppo/board
  - _self_
total_steps: 4_000_000
network:
  encoder: small_cnn
  hidden: [128]
