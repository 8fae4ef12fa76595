# QMIX (Rashid et al. 2018). Its mixer reads the env's state(), or else all the agents' observations.
defaults: [vdn, _self_]
name: qmix
kind: qmix
