# The algorithm's own defaults.
