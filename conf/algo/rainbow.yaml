# Rainbow (Hessel et al. 2018): every switch of dqn, with noisy layers in place of random actions.
defaults: [c51, _self_]
name: rainbow
double: true
dueling: true
noisy: true
prioritized: true
n_step: 3
epsilon: 0.0
epsilon_final: 0.0
