defaults:
  - /preset/_algorithm/default
  - _self_
algo:
  lr: 0.0007
  critic_lr: 0.002
  lr_schedule: linear
  horizon: auto
  batch_size: auto
  gae_lambda: 0.96
  recompute_advantage: true
  initial_log_std: {gaussian: -0.5}
  target_kl: 0.05  # the learning rate suits few action dimensions, and this limits the update where there are many
  # Rewards are normalised already. Doing so again in each minibatch would shrink a rare fall to the size of a solved
  # task's noise, and the policy would forget how to avoid it.
  normalize_advantage: auto
  value_coef: auto
