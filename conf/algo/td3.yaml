# Twin delayed DDPG (Fujimoto et al. 2018). Noise is measured in half-widths of the action space.
defaults: [_off_policy, _self_]
name: td3
kind: td3
critic_lr: null  # the critics' own rate, on the schedule of lr
critic_max_grad_norm: null  # the critics' own gradient clip; null is max_grad_norm
num_critics: 2  # targets take the most pessimistic view of them
actor_delay: 2  # critic updates for each update of the actor and the targets
bounds_coef: 0.0  # weight of a penalty on outputs beyond ±2.5 before the tanh, where the actor would stop learning
target_noise: 0.2  # smooths the target's action
target_noise_clip: 0.5  # the most that this noise may be
noise: gaussian  # exploration; or ou, for Ornstein-Uhlenbeck
noise_sigma: 0.1  # the scale of exploration noise
noise_theta: 0.15  # the pull of ou noise toward 0
noise_dt: 1.0  # the time that an env step takes in ou noise
