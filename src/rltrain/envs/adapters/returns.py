"""Records an episode's return below the configured wrappers, so that logged returns are in the env's own units."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.wrappers.built_in import Result
from rltrain.envs.wrappers.layers import layers
from rltrain.errors import InputError

OLD_GYM = (
    "this env uses the old Gym API. Return (observation, info) from reset(seed, options) and (observation, reward, "
    "terminated, truncated, info) from step, or wrap it with shimmy's GymV21CompatibilityV0."
)


class RewardSum:
    """Takes the place of a wrapper's `step`, and sums its rewards. Another layer would hide it from the next one."""

    def __init__(self, wrapper: Any) -> None:
        self.score: Any = 0.0
        self.step = wrapper.step
        vars(wrapper)["step"] = self

    def __call__(self, action: Any) -> Any:
        result = self.step(action)
        self.score = _add(self.score, result[1])
        return result


def _add(score: Any, reward: Any) -> Any:
    return score + (reward if isinstance(reward, float) else np.asarray(reward, np.float64))


class ReturnRecorder(gym.Wrapper):
    """Sits below the wrapper stack, so that logged returns are the env's own, and catches the old Gym API."""

    score: Any = 0.0
    above: Sequence[RewardSum] = ()  # innermost first

    def watch_wrappers(self, outermost: gym.Env) -> None:
        """Sum the rewards of each wrapper above too, in case one of them makes a number of a vector reward."""
        wrappers = itertools.takewhile(lambda layer: layer is not self, layers(outermost))
        self.above = [RewardSum(wrapper) for wrapper in wrappers][::-1]

    def episode_return(self, num_agents: int) -> np.ndarray:
        """That of the innermost layer whose reward is one number, or one for each agent."""
        if np.size(self.score) in (1, num_agents):
            return np.ravel(self.score)
        return np.ravel(next((each for each in self.above if np.size(each.score) in (1, num_agents)), self).score)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.score = 0.0
        for each in self.above:
            each.score = 0.0
        try:
            result = self.env.reset(**kwargs)
        except TypeError as error:
            if "reset()" not in str(error):
                raise
            raise InputError(OLD_GYM) from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(OLD_GYM)
        return result

    def step(self, action: Any) -> Result:
        result = self.env.step(action)
        if len(result) != 5:
            raise InputError(OLD_GYM)
        self.score = _add(self.score, result[1])
        return result
