# Value decomposition networks (Sunehag et al. 2018). It takes every switch of dqn but categorical and her.
defaults: [dqn, _self_]
name: vdn
kind: vdn
