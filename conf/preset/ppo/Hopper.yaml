# Nearby values can stall: at a few hops with a lower λ, or standing still with a higher γ and an entropy bonus.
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
