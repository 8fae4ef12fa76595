# Critics this narrow train on a CPU.
defaults:
  - override /wrappers: none
algo:
  critic_hidden: [256, 256]
  alpha: 0.2
  gamma: 0.98
  warmup_steps: 5000
