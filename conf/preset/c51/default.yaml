# C51's atoms follow the returns, and its loss has no units, so rewards stay as the env gives them.
defaults:
  - /preset/dqn/default
  - _self_
wrappers:
  normalize_reward: null
