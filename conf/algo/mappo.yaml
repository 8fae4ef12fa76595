# Multi-agent PPO (Yu et al. 2022): a shared actor and a central critic.
defaults: [ippo, _self_]
name: mappo
critic: transformer
