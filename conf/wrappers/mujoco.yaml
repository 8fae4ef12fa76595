normalize_observation:
  clip: 10.0  # standard deviations
normalize_reward:  # divides by the standard deviation of the discounted return
  clip: 10.0
