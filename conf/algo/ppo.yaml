# Proximal policy optimisation (Schulman et al. 2017).
defaults: [_on_policy, _self_]
name: ppo
kind: ppo
batch_size: 256
epochs: 10  # passes over each rollout
clip_range: 0.2  # how far an action's probability ratio may move from 1 and still gain
clip_range_schedule: constant  # as lr_schedule
clip_range_final: null  # as lr_final
value_clip_range: null  # clip how far a value may move in one update
target_kl: null  # end an update once a minibatch's KL(old, new) exceeds this
adaptive_kl: 0.01  # with lr_schedule=adaptive, the rate is changed after each epoch to keep the KL near this
recompute_advantage: false  # with fresh values before each epoch
bounds_coef: 0.0  # weight of a penalty on action means beyond ±1.1, where the bounds are ±1 (with squash, before the tanh)
