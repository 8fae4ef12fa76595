"""Records an episode's return below the configured wrappers, so that logged returns are in the env's own units."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.adapters.step_values import has_cost, with_cost_in_info
from rltrain.envs.wrappers.built_in import StepResult
from rltrain.envs.wrappers.layers import layers
from rltrain.errors import InputError

OLD_GYM = (
    "this env uses the old Gym API. Return (observation, info) from reset(seed, options) and (observation, reward, "
    "terminated, truncated, info) from step, or wrap it with shimmy's GymV21CompatibilityV0."
)
VECTOR_REWARD = (
    "the reward is a vector: it {}, but an agent needs a scalar. "
    "Combine them in a wrapper, as in wrappers.scalar._target_=module:Class."
)
_SCALARS = (float, int, np.floating, np.integer)


class RewardSum:
    """Replaces a wrapper's `step` to sum its rewards. Inserting a wrapper would change what the next one wraps."""

    def __init__(self, wrapper: Any) -> None:
        self.score: Any = 0.0
        self.step = wrapper.step
        vars(wrapper)["step"] = self

    def __call__(self, action: Any) -> Any:
        result = self.step(action)
        self.score = _add(self.score, result[1])
        return result


def _add(score: Any, reward: Any) -> Any:
    return score + (float(reward) if isinstance(reward, _SCALARS) else np.asarray(reward, np.float64))


class ReturnRecorder(gym.Wrapper):
    """Sums the env's own rewards. As the innermost wrapper, it also detects the old Gym API."""

    score: Any = 0.0
    wrapper_sums: Sequence[RewardSum] = ()  # innermost first

    def watch_wrappers(self, outermost: gym.Env) -> None:
        """Also sum each outer wrapper's rewards, in case one of them turns a vector reward into a scalar."""
        wrappers = itertools.takewhile(lambda layer: layer is not self, layers(outermost))
        self.wrapper_sums = [RewardSum(wrapper) for wrapper in wrappers][::-1]

    def episode_return(self, num_agents: int) -> np.ndarray:
        """Return the sum of the innermost layer whose reward is one number, or one number for each agent."""
        if isinstance(self.score, float):
            return np.array([self.score])
        scores = [self.score, *(reward_sum.score for reward_sum in self.wrapper_sums)]
        return np.ravel(next((score for score in scores if np.size(score) in (1, num_agents)), self.score))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.score = 0.0
        for reward_sum in self.wrapper_sums:
            reward_sum.score = 0.0
        try:
            result = self.env.reset(**kwargs)
        except TypeError as error:
            if "reset()" not in str(error):
                raise
            raise InputError(OLD_GYM) from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(OLD_GYM)
        return result

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        if len(result) != 5:
            if not has_cost(result):
                raise InputError(OLD_GYM)
            result = with_cost_in_info(result)
        self.score = _add(self.score, result[1])
        return result
