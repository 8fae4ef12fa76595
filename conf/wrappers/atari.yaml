# Innermost first. Change one with wrappers.frame_stack.frames=2, and drop one with wrappers.life_loss=null.
sticky_actions:
  probability: null  # the env's own: 0 for env=Pong, 0.25 for env=ALE/Pong-v5
noop_start:
  max_noops: 30
frame_skip:
  frames: 4
  max_pool: true  # the brighter of the last two frames
grey_resize:
  size: 84
fire_reset: {}  # presses FIRE after a reset and after a lost life
life_loss: {}  # a lost life ends the episode for the learner; logged scores stay whole games
clip_reward:
  limit: 1.0
frame_stack:
  frames: 4
