# The base of the algorithms that learn from a dataset. OfflineSettings declares their keys.
# Their steps, in total_steps and in every period, are gradient steps.
