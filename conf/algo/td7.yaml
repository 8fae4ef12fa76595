# TD7 (Fujimoto et al. 2023). Noise is measured in half-widths of the action space.
defaults: [_off_policy, _self_]
name: td7
kind: td7
