"""Gives single Gymnasium, PettingZoo and Gym envs one interface, in which every value is a list by agent."""
