defaults:
  - /preset/_algorithm/default
  - _self_
total_steps: 200_000
algo:
  lr: 0.003
  lr_schedule: linear
  horizon: auto
  batch_size: auto
  initial_log_std: {gaussian: -1.5}  # the noise shows the student how to recover, and is a start for fine-tuning
  critic_max_grad_norm: 0.5
