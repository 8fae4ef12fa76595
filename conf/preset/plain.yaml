# The values in conf/algo alone, which are the papers' or the usual ones.
