"""Plays episodes with a policy, and scores them."""
