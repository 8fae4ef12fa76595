defaults:
  - /preset/dqn/memory
  - _self_
algo:
  value_rescaling: false
  value_min: null
  value_max: null
wrappers:
  normalize_reward: null  # the atoms follow the returns
