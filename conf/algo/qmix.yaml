# QMIX (Rashid et al. 2018). Its mixer reads the env's state(), or else all the agents' observations.
defaults: [vdn, _self_]
name: qmix
kind: qmix
mixing_width: 32  # of the mixer's hidden layer
hypernetwork_hidden: [64]  # layer widths of the networks that give the mixer its weights
