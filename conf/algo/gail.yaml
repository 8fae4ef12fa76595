# Adversarial imitation (Ho and Ermon 2016), on PPO.
defaults: [ppo, _self_]
name: gail
kind: gail
demonstrations: null  # a Minari dataset's local id or path, or a list of them
use_actions: true  # false judges (s, s') instead of (s, a), so the demonstrations need no actions
use_masks: true  # the discriminator also sees which actions were allowed
absorbing_states: true  # judges where and how often episodes terminate; false favours staying alive
observation_key: null  # an entry of the observation or the info to read as s
task_reward_share: 0.0  # 0 is imitation only, 1 the env's reward only. normalize_reward scales just that share
discriminator_hidden: [100, 100]  # its layer widths
discriminator_lr: 3.0e-4  # for Adam with its usual betas and no gradient clip
discriminator_lr_schedule: null  # null is constant, or adapts with lr if lr_schedule=adaptive
discriminator_lr_final: null  # as lr_final
discriminator_updates: 10  # gradient steps for each rollout
discriminator_batch_size: 64  # steps from each side in its gradient step
gradient_penalty_coef: 0.0  # weight of the discriminator's squared slope at the demonstrations
