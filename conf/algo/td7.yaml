# TD7 (Fujimoto et al. 2023). Noise is measured in half-widths of the action space.
defaults: [_off_policy, _self_]
name: td7
kind: td7
warmup_steps: 25_000
tau: 1.0
target_every: 250  # env steps' worth of updates between moves of the targets and the fixed embeddings
prioritized: true  # loss-adjusted: errors below 1 count as 1, and there are no importance weights
priority_alpha: 0.4
priority_beta: 0.0
priority_beta_schedule: constant
embedding_size: 256  # of the state and state-action embeddings
actor_delay: 2  # critic updates for each update of the actor
bounds_coef: 0.0  # weight of a penalty on outputs beyond ±2.5 before the tanh, where the actor would stop learning
target_noise: 0.2  # smooths the target's action
target_noise_clip: 0.5  # the most that this noise may be
noise_sigma: 0.1  # exploration
policy_checkpoints: true  # update between episodes, and evaluate the policy whose worst training return was best
assessment_episodes: 20  # that a policy must pass to become the checkpoint
assessment_after: 750_000  # env steps, before which one episode will do
record_discount: 0.9  # scales the return to beat, once, at that point
