total_steps: 2_000_000
env:
  num_envs: 128
  max_episode_steps: 1000
algo:
  lr: 0.0005
