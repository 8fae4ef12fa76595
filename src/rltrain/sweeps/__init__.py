"""Starts many runs from one command."""
