# No env's preset: the algorithm's default.yaml, which is tuned for an unknown env, or else as plain.
