# CrossQ (Bhatt et al. 2024). The paper has critic_hidden [2048, 2048], which wants a GPU.
defaults: [sac, _self_]
name: crossq
kind: crossq
lr: 1.0e-3
adam_betas: [0.5, 0.999]
critic_hidden: [1024, 1024]  # the critics' own layer widths; null is network.hidden
actor_delay: 3  # critic updates for each update of the actor and alpha
batch_norm_momentum: 0.01  # a batch's share of the running statistics, as in torch. Flax would call it 0.99
batch_norm_warmup: 100_000  # batches of plain batch norm before renormalising begins
