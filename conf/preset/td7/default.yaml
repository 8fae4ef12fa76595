defaults:
  - /preset/_algorithm/default
  - _self_
network:
  hidden: [128, 128]
algo:
  lr: 0.001
  warmup_steps: 500
  bounds_coef: 0.1
  batch_size: 128
  embedding_size: 128
  target_every: 50
  policy_checkpoints: false  # where luck sways a return, one lucky episode would freeze a poor policy for good
