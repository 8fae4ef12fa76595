defaults:
  - /preset/dqn/default
  - _self_
algo:
  batch_size: 64
  updates_per_step: 0.25
