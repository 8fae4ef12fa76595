"""Computes the rewards that a goal-conditioned env would have given for other goals, for hindsight replay (HER)."""
