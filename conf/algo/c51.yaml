# Categorical DQN (Bellemare et al. 2017).
defaults: [dqn, _self_]
name: c51
categorical: true
optimizer_eps: 1.5e-4
