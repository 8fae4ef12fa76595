# Keys of every algorithm that learns from replay.
lr: 3.0e-4  # the learning rate
lr_schedule: constant  # constant, linear, cosine or exponential, over total_steps
lr_final: null  # where the schedule ends; null is 0, or for exponential a hundredth of the start
optimizer: adam  # or radam, rmsprop
optimizer_eps: 1.0e-8  # added to the root of the squared gradient, before dividing by it
adam_betas: [0.9, 0.999]  # how slowly Adam forgets the gradient's mean and its square
rmsprop_alpha: 0.99  # how slowly RMSprop forgets the gradient's square
max_grad_norm: null  # a longer gradient is scaled down to this; null never clips
gamma: 0.99  # the discount: rewards count for about 1 / (1 - gamma) steps
horizon: 1  # steps of each env between updates
batch_size: 256  # transitions in a gradient step
buffer_size: 1_000_000  # env steps that replay keeps
warmup_steps: 1000  # before the first update
random_steps: null  # of uniformly random actions at the start; null is warmup_steps
updates_per_step: 1.0  # gradient steps for each env step, whatever num_envs is
tau: 0.005  # how far a target network moves at each of its updates; 1 copies
n_step: 1  # rewards summed before a target bootstraps
her: false  # replay steps with goals that were reached later (Andrychowicz et al. 2017)
her_goals: 4  # such replays for each with its own goal
prioritized: false  # replay steps with large errors more often (Schaul et al. 2016)
priority_alpha: 0.6  # the exponent of priorities; 0 is uniform
priority_beta: 0.4  # the exponent of importance weights; 1 undoes the bias wholly
priority_beta_schedule: linear  # as lr_schedule
priority_beta_final: 1.0  # as lr_final
