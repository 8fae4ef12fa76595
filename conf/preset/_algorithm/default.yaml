# The general defaults of every algorithm, your own too. Each shipped one adds values that scripts/benchmarks/untuned.py chose.
wrappers:
  normalize_observation: {}
  normalize_reward: {}
