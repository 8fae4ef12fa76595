# These values are sensitive. A lower λ stalls at a few hops, and a higher γ with an entropy bonus at standing still.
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
