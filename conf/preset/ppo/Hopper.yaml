# With a shorter discount it can stall at a few hops, and with a longer one at standing still.
defaults:
  - /preset/ppo/mujoco
  - _self_
network:
  activation: silu
algo:
  lr: 0.0007
  critic_lr: 0.002
  gamma: 0.993
  gae_lambda: 0.96
  initial_log_std: {gaussian: -0.5}
