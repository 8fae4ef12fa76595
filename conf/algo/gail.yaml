# Adversarial imitation (Ho and Ermon 2016), on PPO.
defaults: [ppo, _self_]
name: gail
kind: gail
