# Quantile regression DQN (Dabney et al. 2018). It takes every switch of dqn but categorical.
defaults: [dqn, _self_]
name: qrdqn
kind: qrdqn
