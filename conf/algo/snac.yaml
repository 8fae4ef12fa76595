# Shared-network actor-critic (Christianos et al. 2020): one A2C for all agents. The paper's network is network=gru.
defaults: [a2c, _self_]
name: snac
lr: 3.0e-4
gae_lambda: 0.95
entropy_coef: 0.01
