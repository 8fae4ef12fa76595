# The general defaults of every algorithm, including a user's own.
# Each shipped algorithm's default.yaml adds values that were chosen with scripts/benchmarks/untuned.py.
wrappers:
  normalize_observation: {}
  normalize_reward: {}
