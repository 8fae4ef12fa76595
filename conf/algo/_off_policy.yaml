# Keys of every algorithm that learns from replay. A *_schedule is constant, linear, cosine or exponential, from the
# value to its *_final over total_steps. A null *_final is 0 (for exponential, a hundredth of the start).
lr: 3.0e-4
lr_schedule: constant
lr_final: null
optimizer: adam  # or radam, rmsprop
optimizer_eps: 1.0e-8
adam_betas: [0.9, 0.999]  # how slowly Adam forgets the gradient's mean and its square
rmsprop_alpha: 0.99  # how slowly RMSprop forgets the gradient's square
max_grad_norm: null
gamma: 0.99
horizon: 1  # steps of each env between updates
batch_size: 256
buffer_size: 1_000_000
warmup_steps: 1000  # before the first update
random_steps: null  # of uniformly random actions at the start; null is warmup_steps
updates_per_step: 1.0  # gradient steps for each env step, whatever num_envs is
tau: 0.005  # how far a target network moves at each of its updates; 1 copies
n_step: 1
her: false  # replay steps with goals that were reached later (Andrychowicz et al. 2017)
her_goals: 4  # such replays for each with its own goal
prioritized: false
priority_alpha: 0.6
priority_beta: 0.4
priority_beta_schedule: linear
priority_beta_final: 1.0
