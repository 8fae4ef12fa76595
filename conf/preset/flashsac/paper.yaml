# The paper's sizes and values for one env, which need a GPU. For 1,024 envs it has batch_size 2048, n_step 3,
# updates_per_step 0.002 and warmup_steps 100,000.
network:
  actor_hidden: [128, 128]
  critic_hidden: [256, 256]
algo:
  batch_size: 512
  warmup_steps: 10_000
