# Deep deterministic policy gradient (Lillicrap et al. 2015): td3 without its three additions.
defaults: [td3, _self_]
name: ddpg
num_critics: 1
actor_delay: 1
target_noise: 0.0
