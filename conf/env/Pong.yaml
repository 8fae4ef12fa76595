id: ALE/Pong-v5
kwargs:
  repeat_action_probability: 0.0  # no sticky actions, as in most published scores
