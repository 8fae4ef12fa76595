"""Algorithms that learn from each fresh rollout, and then discard it."""
