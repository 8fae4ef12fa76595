"""Builds a user's callbacks, calls them, and saves their state."""
