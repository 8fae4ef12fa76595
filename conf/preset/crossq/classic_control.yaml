defaults:
  - /preset/sac/classic_control
  - _self_
algo:
  critic_hidden: [128, 128]
