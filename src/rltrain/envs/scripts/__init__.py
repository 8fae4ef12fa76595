"""Lets a user's own function, class or object act in the envs, on their raw observations."""
