# Deep Q-learning (Mnih et al. 2015). double, dueling, noisy, prioritized, n_step and categorical combine freely.
defaults: [_off_policy, _self_]
name: dqn
kind: dqn
max_grad_norm: 10.0
horizon: 4
batch_size: 64
buffer_size: 100_000
updates_per_step: 0.25
tau: 1.0  # below 1, lower target_every too
target_every: 500  # env steps between updates of the target network
loss: huber  # or squared
epsilon: 1.0  # the chance of a random action
epsilon_schedule: linear  # as lr_schedule
epsilon_final: 0.05  # as lr_final
epsilon_span: 0.1  # the share of total_steps that its schedule takes
double: false  # choose the next action with the online network (van Hasselt et al. 2016)
dueling: false  # separate streams for the value and the advantages (Wang et al. 2016)
noisy: false  # explore with noisy layers (Fortunato et al. 2018)
noisy_sigma: 0.5  # their first scale
categorical: false  # learn the return's distribution, as c51 does
atoms: 51  # how many values that distribution has
value_min: -10.0  # the lowest discounted return that the atoms cover; null follows the returns in replay
value_max: 10.0  # the highest, or null likewise
value_rescaling: false  # learn about the square root of the value, for rewards that vary widely (Pohlen et al. 2018)
