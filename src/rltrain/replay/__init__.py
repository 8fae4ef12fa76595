"""The replay buffer that every replay-based algorithm uses."""
