"""Finds out whether copies of an env share one world, so that stepping one of them moves the others.

A factory may hand out one object, or the state may live in a module or a C library, as with libsumo.
"""

import numpy as np

from rltrain.envs.random_play import random_steps
from rltrain.envs.vector import VectorEnv

STEPS = 8
# Whether the other copy moves during each further play. The order is irregular, so that an env which cycles through
# its levels cannot match it. A random value matches it with a probability below 1e-9.
OTHER_MOVES = [digit == "1" for digit in "1001101011100010110000111101001"]

ONE_COPY = "If there can be only one copy, add env.num_envs=1 eval.episodes=0."


def copies_interfere(watched: VectorEnv, other: VectorEnv) -> bool:
    """Play the same seed and actions many times on one copy, while a second copy either rests or moves.

    They interfere if some value is always the same while the other rests, and never that while it moves.
    An env that is merely not repeatable has no such value. Independent, repeatable copies need only two plays.
    Each batch holds one copy.
    """
    alone = _play(watched, None)
    suspects = np.ones(alone.shape, bool)
    for moves in OTHER_MOVES:
        try:
            values = _play(watched, other if moves else None)
            is_same = (values == alone) | (np.isnan(values) & np.isnan(alone))
        except Exception:  # one copy's reset may have closed the other's connection
            is_same = np.zeros(alone.shape, bool)
        suspects &= is_same != moves
        if not suspects.any():
            return False
    return True


def _play(watched: VectorEnv, other: VectorEnv | None) -> np.ndarray:
    """Return the watched copy's observations, rewards and endings as one row. The other steps between its steps."""
    steps = random_steps(watched, watched.reset(0), 0, STEPS, np.inf)
    other_steps = random_steps(other, other.reset(1), 1, STEPS, np.inf) if other else iter(())
    values = []
    for step in steps:
        values += [*step.next_observation.values(), step.reward, step.terminated, step.truncated]
        next(other_steps, None)
    return np.concatenate([np.ravel(value) for value in values], dtype=np.float32)
