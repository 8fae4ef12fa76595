# Random network distillation (Burda et al. 2019): PPO's keys, with the class in rnd.py.
defaults: [ppo, _self_]
kind: rnd:RND
epochs: 4
batch_size: 512
entropy_coef: 0.001
