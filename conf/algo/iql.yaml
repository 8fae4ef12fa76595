# Implicit Q-learning (Kostrikov et al. 2022), with the values for locomotion.
# For AntMaze the paper has expectile 0.9, beta 10, return_range null and reward_shift -1.
defaults: [_offline, _self_]
name: iql
kind: iql
actor_lr: 3.0e-4  # lr is that of Q and V
actor_lr_schedule: cosine  # as lr_schedule
actor_lr_final: null  # as lr_final
tau: 0.005  # how far the target critics move at each step
expectile: 0.7  # 0.5 values the data's own policy; nearer 1, its best actions
beta: 3.0  # the inverse temperature of the advantage weights; 0 is behaviour cloning
max_weight: 100.0  # the cap on an advantage weight
return_range: 1000.0  # scales rewards so that the data's best and worst returns are this far apart; null does not
least_return_spread: 0.1  # those returns count as at least this far apart, as a share of the most that an episode pays
reward_shift: 0.0  # added to each reward after that
