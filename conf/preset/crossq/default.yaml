defaults:
  - /preset/sac/default
  - _self_
algo:
  critic_hidden: [256, 256]  # the paper's take eleven times as long, which only a large task repays
