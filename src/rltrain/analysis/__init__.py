"""Statistics, tables and plots of finished work. Nothing here imports torch, or code that a run names."""
