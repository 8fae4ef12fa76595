# Implicit Q-learning (Kostrikov et al. 2022), with the values for locomotion.
# For AntMaze the paper has expectile 0.9, beta 10, return_range null and reward_shift -1.
defaults: [_offline, _self_]
name: iql
kind: iql
