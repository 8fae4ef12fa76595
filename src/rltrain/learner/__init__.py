"""Builds an algorithm from settings, runs its updates, and saves its state."""
