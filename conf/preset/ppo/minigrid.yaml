total_steps: 200_000
algo:
  lr: 0.001
  lr_schedule: linear
  horizon: 64
  epochs: 4
  entropy_coef: 0.01
eval:
  deterministic: false  # with a partial view, a greedy policy can turn in circles
