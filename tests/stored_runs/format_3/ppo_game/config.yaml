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
preset: ppo/tictactoe
algo:
  name: ppo
  kind: ppo
  lr: 0.002
  lr_schedule: linear
  lr_final: null
  lr_warmup_steps: 0
  optimizer: adam
  optimizer_kwargs: {}
  weight_decay: null
  optimizer_eps: 1.0e-05
  adam_betas:
  - 0.9
  - 0.999
  rmsprop_alpha: 0.99
  max_grad_norm: 0.5
  gamma: 0.99
  horizon: 8
  batch_size: 128
  gae_lambda: 0.7
  normalize_advantage: false
  value_coef: 0.5
  entropy_coef: 0.25
  entropy_coef_schedule: exponential
  entropy_coef_final: 0.015
  critic_lr: 0.002
  critic_max_grad_norm: null
  initial_log_std: -0.5
  squash: false
  gsde: false
  gsde_every: null
  share_torso: null
  share_weights: true
  critic: own
  critic_layers: 1
  critic_heads: 2
  team_value: false
  epochs: 2
  clip_range: 0.2
  clip_range_schedule: constant
  clip_range_final: null
  value_clip_range: null
  proximal_coef: 0.3
  proximal_coef_schedule: constant
  proximal_coef_final: null
  target_kl: 0.05
  adaptive_kl: 0.01
  recompute_advantage: false
  bounds_coef: 0.0
env:
  id: classic/tictactoe-v3
  name: tictactoe
  family: pettingzoo
  kwargs: {}
  num_envs: 2
  num_agents: null
  ignore_keys: []
  observation_kind: auto
  max_entities: null
  max_edges: null
  opponents:
  - self
  - past
  action_bound: null
  backend: sync
  max_episode_steps: null
  replay_actions: true
  reseed_every: 2000
  timeout_seconds: 300.0
network:
  name: gru
  encoder: mlp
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
  agent_embedding: 16
  picks: none
  entity_width: 32
  attention_layers: 1
  attention_heads: 2
  memory:
    cell: gru
    size: 4
    action_embedding: 2
    sequence_length: 2
    burn_in: 1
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
  metric: rating
  goal: max
  kwargs: {}
  seed: 0
  options: null
  baselines: []
  opponents:
  - random
  - past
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
