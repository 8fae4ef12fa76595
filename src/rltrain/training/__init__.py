"""Launches a run, and drives its training loop."""
