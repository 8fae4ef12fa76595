"""Builds envs and steps them in batches. Only `batched/` imports torch, so that worker processes start quickly."""
