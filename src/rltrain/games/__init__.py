"""Seats players at games, learns from the learner's seats, and rates players by their results."""
