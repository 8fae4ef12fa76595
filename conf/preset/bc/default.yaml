wrappers:
  normalize_observation: {}
