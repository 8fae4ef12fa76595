# A2C with self-imitation (Oh et al. 2018).
defaults: [a2c, _self_]
name: sil
kind: sil
