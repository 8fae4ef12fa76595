"""The gradient step, and the optimiser that it uses."""
