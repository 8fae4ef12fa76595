# Takes only the algorithm's own defaults, which are the papers' or the usual ones.
