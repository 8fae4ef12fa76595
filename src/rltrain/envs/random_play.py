"""Steps a batch of envs with random legal actions."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from rltrain.envs.vector import Step
from rltrain.spaces.observations import Arrays


def random_steps(envs: Any, observation: Arrays, seed: int, max_steps: int, max_seconds: float) -> Iterator[Step]:
    generator = np.random.default_rng(seed)
    deadline = None
    for _ in range(max_steps):
        step = envs.step(envs.spaces.allowed_action(observation, lambda shape: generator.uniform(-1, 1, shape)))
        observation = step.observation
        yield step
        deadline = deadline or time.monotonic() + max_seconds  # the first step may have compiled something
        if time.monotonic() > deadline:
            return
