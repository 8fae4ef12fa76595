# Shared experience actor-critic (Christianos et al. 2020): as iac, and each agent learns from the others' steps.
defaults: [iac, _self_]
name: seac
kind: seac
shared_experience_coef: 1.0  # the weight of the other agents' steps; 0 is iac
