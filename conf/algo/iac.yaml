# Independent actor-critic (Christianos et al. 2020): one A2C for each agent.
defaults: [snac, _self_]
name: iac
share_weights: false
