# A2C with self-imitation (Oh et al. 2018).
defaults: [a2c, _self_]
name: sil
kind: sil
entropy_coef: 0.01
buffer_size: 100_000
imitation_updates: 4  # gradient steps after each A2C update
imitation_batch_size: 512
imitation_oversample: false  # true fills the batch even while fewer steps are stored, so that a few take a full step
imitation_entropy_coef: 0.01
imitation_value_coef: 0.005
advantage_clip: 1.0  # the most that return minus value counts for; null for no limit
only_rewarded: false  # imitate only episodes with a positive reward in them
priority_alpha: 0.6
priority_beta: 0.1
priority_beta_schedule: constant
priority_beta_final: 1.0
