"""Writes, finds and reads a run's checkpoint files."""
