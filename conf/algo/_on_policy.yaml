# Keys of every actor-critic.
lr: 3.0e-4  # the learning rate
lr_schedule: constant  # constant, linear, cosine or exponential, over total_steps
lr_final: null  # where the schedule ends; null is 0, or for exponential a hundredth of the start
critic_lr: null  # the critic's own rate, on the schedule of lr
optimizer: adam  # or radam, rmsprop
optimizer_eps: 1.0e-5  # added to the root of the squared gradient, before dividing by it
adam_betas: [0.9, 0.999]  # how slowly Adam forgets the gradient's mean and its square
rmsprop_alpha: 0.99  # how slowly RMSprop forgets the gradient's square
max_grad_norm: 0.5  # a longer gradient is scaled down to this; null never clips
critic_max_grad_norm: null  # clips the critic on its own, and leaves max_grad_norm to the actor and any shared layers
gamma: 0.99  # the discount: rewards count for about 1 / (1 - gamma) steps
gae_lambda: 0.95  # 0 trusts the critic after one step, and 1 uses the whole return
horizon: 128  # steps of each env between updates; auto follows total_steps and env.num_envs
batch_size: null  # env steps in a gradient step, each with all its agents; null is the whole rollout, and auto a sixteenth of it, but at least 128
normalize_advantage: true  # within each minibatch; auto does so only where actor and critic share layers
value_coef: 0.5  # the weight of the critic's loss; auto is 0.5, or 0.1 where actor and critic share layers
entropy_coef: 0.0  # the weight of the entropy bonus, which keeps the policy exploring
entropy_coef_schedule: constant  # as lr_schedule
entropy_coef_final: null  # as lr_final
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
critic_heads: 2  # of the transformer
team_value: false  # a central critic gives one value for the team's mean reward
