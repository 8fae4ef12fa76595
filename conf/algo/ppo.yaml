# Proximal policy optimisation (Schulman et al. 2017).
defaults: [_on_policy, _self_]
name: ppo
kind: ppo
