# Keys of every algorithm that learns from a dataset. Here a step, in total_steps and in every period, is one gradient
# step.
demonstrations: null  # a Minari dataset's local id or path, or a list of them
lr: 3.0e-4  # the learning rate
lr_schedule: constant  # constant, linear, cosine or exponential, over total_steps
lr_final: null  # where the schedule ends; null is 0, or for exponential a hundredth of the start
optimizer: adam  # or radam, rmsprop
optimizer_eps: 1.0e-8  # added to the root of the squared gradient, before dividing by it
adam_betas: [0.9, 0.999]  # how slowly Adam forgets the gradient's mean and its square
rmsprop_alpha: 0.99  # how slowly RMSprop forgets the gradient's square
max_grad_norm: null  # a longer gradient is scaled down to this; null never clips
gamma: 0.99  # the discount: rewards count for about 1 / (1 - gamma) steps
horizon: 100  # gradient steps between checks for what is due
batch_size: 256  # transitions in a gradient step
