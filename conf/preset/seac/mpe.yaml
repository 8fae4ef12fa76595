# These teams do best by taking different roles, and the paper's weight of 1 pulls every agent toward one policy.
defaults:
  - /preset/snac/mpe
  - _self_
algo:
  shared_experience_coef: 0.03
