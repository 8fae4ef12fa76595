# Parallelised Q-network (Gallici et al. 2025): no replay and no target network.
name: pqn
kind: pqn
lr: 3.0e-4  # the learning rate
lr_schedule: linear  # constant, linear, cosine or exponential, over total_steps
lr_final: null  # where the schedule ends; null is 0, or for exponential a hundredth of the start
optimizer: radam  # or adam, rmsprop
optimizer_eps: 1.0e-8  # added to the root of the squared gradient, before dividing by it
adam_betas: [0.9, 0.999]  # how slowly Adam forgets the gradient's mean and its square
rmsprop_alpha: 0.99  # how slowly RMSprop forgets the gradient's square
max_grad_norm: 10.0  # a longer gradient is scaled down to this; null never clips
gamma: 0.99  # the discount: rewards count for about 1 / (1 - gamma) steps
q_lambda: 0.65  # 0 is one-step Q-learning, and 1 the rollout's whole return
horizon: 32  # steps of each env between updates; auto follows total_steps and env.num_envs
batch_size: 128  # transitions in a gradient step; auto is a sixteenth of the rollout, but at least 128
epochs: 2  # passes over each rollout
epsilon: 1.0  # the chance of a random action
epsilon_schedule: linear  # as lr_schedule
epsilon_final: 0.05  # as lr_final
epsilon_span: 0.1  # the share of total_steps that its schedule takes
