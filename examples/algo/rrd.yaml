# Randomised return decomposition (Ren et al. 2022): PPO's keys, with the class in rrd.py.
defaults: [ppo, _self_]
kind: rrd:RRD
