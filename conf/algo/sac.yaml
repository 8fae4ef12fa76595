# Soft actor-critic (Haarnoja et al. 2018), also for discrete actions (Christodoulou 2019).
defaults: [_off_policy, _self_]
name: sac
kind: sac
critic_lr: null  # the critics' own rate, on the schedule of lr
critic_max_grad_norm: null  # the critics' own gradient clip; null is max_grad_norm
alpha: 1.0  # the weight of entropy, or its starting value when it is learned
learn_alpha: true  # tune alpha so that the entropy meets target_entropy
target_entropy: null  # minus the action's dimensions; for discrete actions, half of the most possible
