"""Copies what a run logs to Weights & Biases or MLflow, from a process of its own."""
