total_steps: 200_000
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 8
