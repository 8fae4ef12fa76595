total_steps: 300_000
env:
  num_envs: 16
network:
  hidden: [128, 128]
wrappers:
  normalize_reward:
    clip: 10.0
algo:
  lr: 0.001
  q_lambda: 0.95
  horizon: 64
  epochs: 4
  epsilon_final: 0.05
  epsilon_span: 0.2
