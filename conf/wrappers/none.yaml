# No wrappers.
