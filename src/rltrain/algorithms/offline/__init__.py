"""Algorithms that learn from a dataset, and step no env."""
