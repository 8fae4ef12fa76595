defaults:
  - /preset/dqn/classic_control
  - _self_
total_steps: 200_000
algo:
  buffer_size: 200_000
  dueling: true
