"""How an update runs: the gradient step, its optimiser and compiler, devices and ranks."""
