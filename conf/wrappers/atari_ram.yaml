# The atari stack without what works on pictures, for env.kwargs.obs_type=ram. Innermost first.
sticky_actions:
  probability: null  # the env's own: 0 for env=Pong, 0.25 for env=ALE/Pong-v5
noop_start:
  max_noops: 30
frame_skip:
  frames: 4
  max_pool: false
fire_reset: {}  # presses FIRE after a reset and after a lost life
life_loss: {}  # a lost life ends the episode for the learner; logged scores stay whole games
clip_reward:
  limit: 1.0
