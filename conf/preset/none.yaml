# Takes only the general defaults, which are the nearest default.yaml along the algorithm's ancestry.
