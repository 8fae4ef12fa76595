# The algorithm's preset for the env's name, then for its family, and else as none.
