defaults:
  - /preset/dqn/classic_control
  - _self_
total_steps: 80_000
algo:
  n_step: 5
