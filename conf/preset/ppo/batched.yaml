# For a fast batched simulator: many short rollouts, in four minibatches. Choose it with preset=batched.
defaults:
  - override /wrappers: mujoco
  - _self_
total_steps: 2_000_000
env:
  num_envs: 1024
algo:
  horizon: 24
  batch_size: 6144
  epochs: 5
  lr: 0.001
  lr_schedule: adaptive
eval:
  episodes: 256
