# Soft actor-critic (Haarnoja et al. 2018), also for discrete actions (Christodoulou 2019).
defaults: [_off_policy, _self_]
name: sac
kind: sac
