"""A run's folder: its config, summary, metrics and lock."""
