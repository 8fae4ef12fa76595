"""Asks a goal-conditioned env what its steps would have earned with other goals."""
