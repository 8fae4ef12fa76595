"""Describes observations and actions as named parts, for each agent. This package does not import torch."""
