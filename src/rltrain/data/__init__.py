"""The experience that algorithms learn from: rollouts, replay and datasets."""
