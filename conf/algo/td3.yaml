# Twin delayed DDPG (Fujimoto et al. 2018). Noise is measured in half-widths of the action space.
defaults: [_off_policy, _self_]
name: td3
kind: td3
