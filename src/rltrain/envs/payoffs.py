"""Tells from random play how the returns of an env's agents are related."""

from contextlib import closing
from typing import Literal

import numpy as np

from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.factory import EnvFactory
from rltrain.envs.random_play import random_steps
from rltrain.spaces.agents import Spaces
from rltrain.system.global_random import global_randomness

Payoffs = Literal["zero-sum", "cooperative", "general-sum", "unknown"]

# The trial ends at the first of these counts. A limit in seconds would make the result depend on the machine.
TRIAL_STEPS = 2000
TRIAL_EPISODES = 50
FEWEST_EPISODES = 3


def find_payoffs(factory: EnvFactory, spaces: Spaces) -> Payoffs:
    """Play at random, and classify the returns. A constant sum counts as zero. Real hardware is not stepped."""
    if factory.is_hardware:
        return "unknown"
    returns = []
    has_rewards = False
    with global_randomness(0), closing(SyncEnvs(factory, spaces, [0])) as envs:
        for step in random_steps(envs, envs.reset(0), 0, TRIAL_STEPS, np.inf):
            returns += [episode.returns for episode in step.episodes]
            has_rewards |= bool(step.reward.any())
            if len(returns) == TRIAL_EPISODES:
                break
    return classify(np.array(returns)) if has_rewards and len(returns) >= FEWEST_EPISODES else "unknown"


def classify(returns: np.ndarray) -> Payoffs:
    """Classify the returns [episodes, agents] of an env that has given some reward."""
    rounding = 1e-6 * np.abs(returns).max()
    if np.ptp(returns, axis=1).max() <= rounding:
        return "cooperative"
    totals = returns.sum(axis=1)
    if np.ptp(totals) > rounding:
        return "general-sum"
    # Returns that never vary have a constant sum too, but do not show that one agent's gain is another's loss.
    return "zero-sum" if np.ptp(returns, axis=0).max() > rounding or abs(totals[0]) <= rounding else "unknown"
