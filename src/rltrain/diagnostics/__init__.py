"""Warns of settings that have no effect, and of training that has gone wrong."""
