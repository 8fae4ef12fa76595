"""Policies that act outside training."""
