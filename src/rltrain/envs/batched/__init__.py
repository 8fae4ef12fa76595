"""The `batched` backend: a user's own simulator, which steps all its envs in one call, in NumPy or in torch."""
