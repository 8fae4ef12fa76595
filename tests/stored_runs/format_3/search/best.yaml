# @package _global_
algo:
  horizon: 8
  lr: 0.008953
  name: a2c
device: cpu
env:
  backend: sync
  id: CartPole-v1
  num_envs: 2
eval:
  episodes: 1
  every: 32
  max_steps: 20
network:
  hidden:
  - 4
preset: a2c/classic_control
threads: 1
total_steps: 32
# The search replaces this file, unless you have edited it. Checksum: 6b8d3df5
