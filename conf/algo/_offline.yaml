# Keys of every algorithm that learns from a dataset. Here a step, in total_steps and in every period, is one gradient
# step. Schedules are as in _off_policy.yaml.
demonstrations: null  # a Minari dataset's local id or path, or a list of them
lr: 3.0e-4
lr_schedule: constant
lr_final: null
optimizer: adam  # or radam, rmsprop
optimizer_eps: 1.0e-8
adam_betas: [0.9, 0.999]
rmsprop_alpha: 0.99
max_grad_norm: null
gamma: 0.99
horizon: 100  # gradient steps between checks for what is due
batch_size: 256
