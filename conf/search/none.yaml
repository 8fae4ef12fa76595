# No search: a multirun is a grid.
