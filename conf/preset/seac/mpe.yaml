# The paper's weight of 1 scores far lower on simple_spread, perhaps because it keeps agents from taking different roles.
defaults:
  - /preset/a2c/mpe
  - _self_
algo:
  shared_experience_coef: 0.03
