# On simple_spread, a small weight scores far better than the paper's 1, perhaps because agents need different roles.
defaults:
  - /preset/a2c/mpe
  - _self_
algo:
  shared_experience_coef: 0.03
