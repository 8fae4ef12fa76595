# Value decomposition networks (Sunehag et al. 2018). It takes every switch of dqn but categorical and her.
defaults: [dqn, _self_]
name: vdn
kind: vdn
lr: 5.0e-4
batch_size: 256  # env steps, each with all its agents
updates_per_step: 0.05
target_every: 2000
loss: squared
double: true
