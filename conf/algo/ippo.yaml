# Independent PPO (Yu et al. 2022): each critic sees its own agent.
defaults: [ppo, _self_]
name: ippo
entropy_coef: 0.01
