"""Envs, batched over copies and agents. Nothing here imports torch, so that workers start quickly."""
