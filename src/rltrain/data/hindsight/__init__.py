"""Hindsight experience replay, which relabels stored steps with goals that were reached later."""
