# Advantage actor-critic (Mnih et al. 2016).
defaults: [_on_policy, _self_]
name: a2c
kind: a2c
lr: 7.0e-4
optimizer: rmsprop
horizon: 5
gae_lambda: 1.0
normalize_advantage: false
