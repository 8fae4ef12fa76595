# A2C with self-imitation (Oh et al. 2018).
defaults: [a2c, _self_]
name: sil
kind: sil
entropy_coef: 0.01
buffer_size: 100_000  # env steps that replay keeps
imitation_updates: 4  # gradient steps after each A2C update
imitation_batch_size: 512  # steps in each of those
imitation_entropy_coef: 0.01  # the entropy bonus while imitating
imitation_value_coef: 0.005  # the weight of the critic's loss while imitating
advantage_clip: 1.0  # the most that return minus value counts for; null for no limit
only_rewarded: false  # imitate only episodes with a positive reward in them
priority_alpha: 0.6  # the exponent of priorities; 0 is uniform
priority_beta: 0.1  # the exponent of importance weights; 1 undoes the bias wholly
priority_beta_schedule: constant  # as lr_schedule
priority_beta_final: 1.0  # as lr_final
