defaults:
  - /preset/sac/default
  - _self_
algo:
  critic_hidden: [256, 256]  # the paper's widths take over ten times as long, which only a large task repays
  batch_size: 128
  actor_delay: 1
  n_step: 3  # without it, values spread too slowly for a short run
