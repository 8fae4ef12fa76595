"""The backends, which step single envs in batches: in this process, in worker processes, or natively as arrays."""
