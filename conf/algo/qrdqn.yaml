# Quantile regression DQN (Dabney et al. 2018). It takes every switch of dqn but categorical.
defaults: [dqn, _self_]
name: qrdqn
kind: qrdqn
optimizer_eps: 3.125e-4
max_grad_norm: null
quantiles: 200  # of each action's return
