# The preset for the env's name or family, along the algorithm's ancestry, and else as none.
