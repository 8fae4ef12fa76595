"""Continues a run from its checkpoint, and reports whatever keeps that from being exact."""
