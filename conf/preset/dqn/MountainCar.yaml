defaults:
  - /preset/dqn/classic_control
  - _self_
total_steps: 300_000
wrappers:
  normalize_observation:
    clip: 10.0
network:
  layer_norm: true  # keeps unvisited states optimistic, so the goal is found sooner
algo:
  lr: 0.002
  gamma: 0.98
  buffer_size: 20_000
  double: false
  epsilon_span: 0.07
