"""Pure functions and statistics of tensors, each with its equation."""
