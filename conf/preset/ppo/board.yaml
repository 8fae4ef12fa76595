# Turn-based games in which every player sees the whole position. They have a best strategy that does not mix,
# so the entropy bonus can fall much further than a game's defaults let it.
defaults:
  - /preset/ppo/default
  - _self_
env:
  num_envs: 64
network:
  hidden: [256, 256]
  activation: relu
algo:
  lr: 0.002
  gae_lambda: 0.7
  epochs: 2
  recompute_advantage: false
  entropy_coef: 0.25
  entropy_coef_schedule: exponential
  entropy_coef_final: 0.015
  proximal_coef: 0.3
