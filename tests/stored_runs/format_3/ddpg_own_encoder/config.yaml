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
constraints: {}
init_from: null
preset: ddpg/default
algo:
  name: ddpg
  kind: td3
  lr: 0.001
  lr_schedule: constant
  lr_final: null
  lr_warmup_steps: 0
  optimizer: adam
  optimizer_kwargs: {}
  weight_decay: null
  optimizer_eps: 1.0e-08
  adam_betas:
  - 0.9
  - 0.999
  rmsprop_alpha: 0.99
  max_grad_norm: null
  gamma: 0.99
  horizon: 1
  batch_size: 4
  buffer_size: 64
  warmup_steps: 16
  random_steps: null
  updates_per_step: 1.0
  tau: 0.02
  n_step: 1
  her: false
  her_goals: 4
  prioritized: false
  priority_alpha: 0.6
  priority_beta: 0.4
  priority_beta_schedule: linear
  priority_beta_final: 1.0
  actor_delay: 1
  bounds_coef: 0.1
  target_noise: 0.0
  target_noise_clip: 0.5
  noise_sigma: 0.1
  critic_lr: null
  critic_max_grad_norm: null
  num_critics: 1
  noise: gaussian
  noise_theta: 0.15
  noise_dt: 1.0
env:
  id: stored_envs:Noise
  name: Noise
  family: null
  kwargs:
    observation: robot
    action: box
  num_envs: 1
  num_agents: null
  ignore_keys: []
  observation_kind: auto
  max_entities: null
  max_edges: null
  opponents: []
  action_bound: null
  backend: sync
  max_episode_steps: null
  replay_actions: true
  reseed_every: 2000
  timeout_seconds: 300.0
network:
  name: stored_networks:Encoder
  encoder: stored_networks:Encoder
  kwargs: {}
  hidden:
  - 4
  actor_hidden: null
  critic_hidden: null
  activation: relu
  layer_norm: false
  image_features: 0
  actor_keys: all
  critic_keys: all
  agent_embedding: 0
  picks: none
  entity_width: 32
  attention_layers: 1
  attention_heads: 2
  memory: null
  freeze: []
wrappers:
  normalize_observation:
    clip: 10.0
  normalize_reward:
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
  seed: 0
  options: null
  baselines: []
  opponents: []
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
