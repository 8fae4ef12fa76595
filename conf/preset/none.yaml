# No env's preset, but the general defaults: the nearest default.yaml along the algorithm's ancestry.
