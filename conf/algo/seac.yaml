# Shared experience actor-critic (Christianos et al. 2020): as iac, and each agent learns from the others' steps.
defaults: [iac, _self_]
name: seac
kind: seac
