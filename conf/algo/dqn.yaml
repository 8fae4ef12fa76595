# Deep Q-learning (Mnih et al. 2015). double, dueling, noisy, prioritized, n_step and categorical combine freely.
defaults: [_off_policy, _self_]
name: dqn
kind: dqn
