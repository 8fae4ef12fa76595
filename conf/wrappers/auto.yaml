# The stack named after the env's family, or none.
