# The defaults of every run. Any key here can be set as key=value. Its comment is its entry in the manual.
# Steps are env steps summed over all envs. Budgets and periods act at the first update at or after them.
defaults:
  - _self_
  - algo: ppo
  - env: CartPole
  - network: auto
  - wrappers: auto  # the stack of the env's family
  - preset: auto  # tuned values, by the env's name and then its family; none is the general defaults, and plain the textbook values
  - search: none

seed: 0  # every random stream is split from it
total_steps: 1_000_000  # the budget, which schedules span
run_dir: null  # a new folder under runs/. The same command with the same run_dir continues that run
device: auto  # cuda if there is one, else cpu; or cpu, cuda, cuda:1, mps
compile: auto  # only when the run is long enough to repay it; or true, false
cuda_graphs: auto  # on a CUDA GPU, replay steps as CUDA graphs whenever they are compiled; or false; or true, which also makes compile=auto true
threads: auto  # for torch and for envs; auto is every allowed core, up to 16, or a job's share in a sweep
jobs: 1  # how many runs of a sweep go at once
max_minutes: null  # save and stop after this long, with exit code 75
stop_at_step: null  # the same at a step; the schedules still span total_steps
stop_at_return: null  # finish once an evaluation's mean reaches this
stop_at: null  # the same for eval.metric
init_from: null  # RUN, RUN@best or RUN@STEP, whose weights and normalisers are the starting point

env:
  id: ???  # a Gymnasium or PettingZoo id, or module:ClassOrFactory
  name: null  # presets are found by name, then family; both follow from the id
  family: null  # such as mujoco or atari; it also picks the wrapper stack
  kwargs: {}  # arguments of the env's constructor
  num_envs: null  # copies stepped together (on each rank); by default 16 on-policy and 1 off-policy
  num_agents: null  # for a Gymnasium env with arrays stacked by agent, unless it has n_agents or num_agents
  ignore_keys: []  # keys of the observation to drop, such as [mission]
  observation_kind: auto  # vector, image (pixels, scaled) or grid (codes or numbers, never scaled); or {KEY: KIND}
  action_bound: null  # gives ± this to the dimensions of a Box action that have no bounds
  backend: auto  # the fastest that resumes exactly; or sync, async, native, batched
  max_episode_steps: null  # replaces Gymnasium's time limit. One built into the env, as max_cycles is, still holds
  replay_actions: true  # resume repeats recent actions to restore the env; set false for real hardware
  reseed_every: 2000  # steps of one env between seeded resets, which bounds that replay
  timeout_seconds: 300  # a worker process that is silent for this long counts as hung

network:
  name: ???  # set by network=
  encoder: auto  # auto, mlp, small_cnn, nature_cnn, impala_cnn or module:Class
  kwargs: {}  # arguments of your own encoder
  hidden: null  # layer widths after the encoder; by default 64-64 on-policy, 256-256 off-policy, 512 after a CNN, 128 after small_cnn
  activation: null  # tanh, relu, elu or silu; by default tanh for on-policy MLPs, else relu
  layer_norm: null  # before each activation; by default only for pqn
  actor_keys: null  # the observation's keys that the actor reads: all but those named critic or privileged, such as privileged_state
  critic_keys: null  # and those that the critic reads: all
  agent_embedding: 0  # width of a learned name for each of the agents that share weights
  memory: null  # network=gru and lstm set it

callbacks: {}  # NAME: {_target_: module:Class, and its arguments}

eval:
  every: null  # a tenth of total_steps. A final evaluation always runs
  episodes: 10  # 0 builds no second env, and scores the training episodes of each period instead
  max_steps: null  # of one episode. By default it plays to its end, and one that never ends is scored on 10,000 steps
  deterministic: auto  # true takes greedy actions, and false samples them. auto samples where that is clearly better
  video: false  # film one episode at each evaluation, into videos/
  metric: return  # picks the best checkpoint and ranks runs; or success_rate, success_once, length, info/KEY
  goal: max  # or min
  kwargs: {}  # laid over env.kwargs in evaluation

checkpoint:
  every: null  # steps between checkpoints
  every_minutes: 2  # and minutes, so a kill loses no more than this
  keep: 2  # the newest, besides the best
  replay: true  # false saves disk space, and gives up exact resume

log:
  every: 2000  # steps between rows of metrics
  info: null  # keys of the env's info to log for each episode: [KEY] for its last value, or {KEY: last, sum, mean, max or min}
  trackers: []  # beside TensorBoard: any of wandb, mlflow

search:  # with -m; see docs/how-to/tuning.md
  trials: null  # 20 once there is an interval or a space to search
  seeds: 3  # that each trial is averaged over
  prune: true  # end a trial that is below the median of the finished ones at an evaluation
  space: {}  # key: sweep, as on the command line
