# CrossQ (Bhatt et al. 2024).
defaults: [sac, _self_]
name: crossq
kind: crossq
