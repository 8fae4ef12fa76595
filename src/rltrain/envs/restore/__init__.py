"""Brings an env back to the state that it had at a checkpoint."""
