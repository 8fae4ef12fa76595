format_version: 3
seed: 0
total_steps: 32
run_dir: null
device: cpu
compile: false
cuda_graphs: auto
precision: float32
threads: 1
jobs: 1
max_minutes: null
stop_at_step: null
stop_at_return: null
stop_at: null
init_from: null
preset: none
algo:
  name: c51
  kind: dqn
  lr: 0.001
  lr_schedule: linear
  lr_final: null
  optimizer: adam
  optimizer_eps: 0.00015
  adam_betas:
  - 0.9
  - 0.999
  rmsprop_alpha: 0.99
  max_grad_norm: 10.0
  gamma: 0.99
  horizon: 4
  batch_size: 4
  buffer_size: 64
  warmup_steps: 16
  random_steps: null
  updates_per_step: 0.25
  tau: 1.0
  n_step: 3
  her: false
  her_goals: 4
  prioritized: false
  priority_alpha: 0.6
  priority_beta: 0.4
  priority_beta_schedule: linear
  priority_beta_final: 1.0
  epsilon: 1.0
  epsilon_schedule: linear
  epsilon_final: 0.02
  epsilon_span: 0.2
  target_every: 250
  loss: squared
  double: true
  dueling: false
  noisy: false
  noisy_sigma: 0.5
  categorical: true
  atoms: 5
  value_min: null
  value_max: null
  value_rescaling: false
env:
  id: CartPole-v1
  name: CartPole
  family: classic_control
  kwargs: {}
  num_envs: 1
  num_agents: null
  ignore_keys: []
  observation_kind: auto
  action_bound: null
  backend: native
  max_episode_steps: null
  replay_actions: true
  reseed_every: 2000
  timeout_seconds: 300.0
network:
  name: auto
  encoder: mlp
  kwargs: {}
  hidden:
  - 4
  activation: relu
  layer_norm: false
  actor_keys: all
  critic_keys: all
  agent_embedding: 0
  memory: null
wrappers:
  normalize_observation:
    clip: 10.0
callbacks: {}
eval:
  every: 32
  episodes: 1
  max_steps: 20
  deterministic: auto
  video: false
  metric: return
  goal: max
  kwargs: {}
checkpoint:
  every: null
  every_minutes: 2.0
  keep: 2
  replay: true
log:
  every: 2000
  info: null
  trackers: []
search:
  trials: null
  seeds: 3
  prune: true
  space: {}
