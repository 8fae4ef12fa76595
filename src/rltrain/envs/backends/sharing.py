"""Detects copies of an env that share one world, so that stepping one of them changes the others.

That happens when a factory returns the same object, or when the state is in a module or a C library, as with libsumo.
"""

import numpy as np

from rltrain.envs.random_play import random_steps
from rltrain.envs.vector import VectorEnv

STEPS = 8
# Whether the other copy is stepped in each repetition. The order is irregular, so that an env that cycles through its
# levels cannot match it. A random value matches it with a probability below 1e-9.
OTHER_MOVES = [digit == "1" for digit in "1001101011100010110000111101001"]

ONE_COPY = "If there can be only one copy, add env.num_envs=1 eval.episodes=0."


def copies_interfere(watched: VectorEnv, other: VectorEnv) -> bool:
    """Repeat the same seed and actions on one copy, while a second copy is either idle or being stepped.

    The copies interfere if some value repeats whenever the other is idle, and never when it is stepped. An env that is
    only non-deterministic has no such value. Each of the two batches holds one copy.
    """
    alone = trajectory(watched, None)
    suspects = np.ones(alone.shape, bool)
    for moves in OTHER_MOVES:
        try:
            values = trajectory(watched, other if moves else None)
            is_same = (values == alone) | (np.isnan(values) & np.isnan(alone))
        except Exception:  # one copy's reset may have closed the other's connection
            is_same = np.zeros(alone.shape, bool)
        suspects &= is_same != moves
        if not suspects.any():
            return False
    return True


def trajectory(watched: VectorEnv, other: VectorEnv | None) -> np.ndarray:
    """Return the watched copy's observations, rewards and done flags as one row. `other` is stepped in between."""
    steps = random_steps(watched, watched.reset(0), 0, STEPS, np.inf)
    other_steps = random_steps(other, other.reset(1), 1, STEPS, np.inf) if other else iter(())
    values = []
    for step in steps:
        values += [*step.next_observation.values(), step.reward, step.terminated, step.truncated]
        next(other_steps, None)
    return np.concatenate([np.ravel(value) for value in values], dtype=np.float32)
