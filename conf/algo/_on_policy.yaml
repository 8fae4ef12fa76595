# Keys of every actor-critic. A *_schedule is constant, linear, cosine or exponential, from the value to
# its *_final over total_steps. A null *_final is 0 (for exponential, a hundredth of the start).
lr: 3.0e-4
lr_schedule: constant
lr_final: null
critic_lr: null  # the critic's own rate, on the schedule of lr
optimizer: adam  # or radam, rmsprop
optimizer_eps: 1.0e-5
adam_betas: [0.9, 0.999]  # how slowly Adam forgets the gradient's mean and its square
rmsprop_alpha: 0.99  # how slowly RMSprop forgets the gradient's square
max_grad_norm: 0.5
critic_max_grad_norm: null  # clips the critic on its own, and leaves max_grad_norm to the actor and any shared layers
gamma: 0.99
gae_lambda: 0.95
horizon: 128  # steps of each env between updates
batch_size: null  # env steps in a gradient step, each with all its agents; null or more is the whole rollout
normalize_advantage: true
value_coef: 0.5
entropy_coef: 0.0
entropy_coef_schedule: constant
entropy_coef_final: null
share_torso: null  # whether actor and critic share their layers; by default only over a CNN

# Continuous actions.
initial_log_std: null  # 0, or -2 with gsde. A preset gives {gaussian: x} or {gsde: x}, for that noise only
squash: false  # pass actions through tanh instead of clipping them
gsde: false  # state-dependent exploration (Raffin et al. 2021)
gsde_every: null  # steps of each env between draws of its noise; null is once a rollout

# Several agents.
share_weights: true  # false gives each agent its own network, loss and gradient clip
critic: own  # each agent's own observation; transformer: all agents'; state: the env's state()
critic_layers: 1  # of the transformer
critic_heads: 2
team_value: false  # a central critic gives one value for the team's mean reward
