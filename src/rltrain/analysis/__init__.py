"""Statistics, tables and plots of runs. Nothing here imports torch, or code that a run names."""
