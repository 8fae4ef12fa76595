# Parallelised Q-network (Gallici et al. 2025): no replay and no target network. Schedules are as in _off_policy.yaml.
name: pqn
kind: pqn
lr: 3.0e-4
lr_schedule: linear
lr_final: null
optimizer: radam  # or adam, rmsprop
optimizer_eps: 1.0e-8
adam_betas: [0.9, 0.999]
rmsprop_alpha: 0.99
max_grad_norm: 10.0
gamma: 0.99
q_lambda: 0.65  # 0 is one-step Q-learning, and 1 the rollout's whole return
horizon: 32  # steps of each env between updates
batch_size: 128
epochs: 2
epsilon: 1.0  # the chance of a random action
epsilon_schedule: linear
epsilon_final: 0.05
epsilon_span: 0.1  # the share of total_steps that its schedule takes
