"""Experience: rollouts, one storage for them, and the samplers and priorities that draw from it."""
