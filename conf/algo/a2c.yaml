# Advantage actor-critic (Mnih et al. 2016).
defaults: [_on_policy, _self_]
name: a2c
kind: a2c
