"""One interface over Gymnasium and PettingZoo envs: every value is a list with one entry per agent."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.envs.adapters.step_values import check_observed, read_flag, read_flags, read_reward, read_rewards
from rltrain.envs.wrappers.built_in import LIFE_LOST, Result
from rltrain.envs.wrappers.layers import layers
from rltrain.errors import InputError
from rltrain.spaces.agents import Layout, Spaces
from rltrain.spaces.observations import MASK_KEY

OLD_GYM = (
    "this env uses the old Gym API. Return (observation, info) from reset(seed, options) and (observation, reward, "
    "terminated, truncated, info) from step, or wrap it with shimmy's GymV21CompatibilityV0."
)


class Outcome(NamedTuple):
    observations: list[Any]  # None for an absent agent
    rewards: Sequence[float]
    terminated: Sequence[bool]  # true for an absent agent
    truncated: Sequence[bool]
    infos: list[Any]
    over: bool  # the env needs a reset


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


class Adapter(ABC):
    """`spaces` holds what is known before a reset: `describe` in factory.py adds the rest."""

    env: Any
    spaces: Spaces

    @abstractmethod
    def reset(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        """Observations and infos."""

    @abstractmethod
    def step(self, actions: list[Any]) -> Outcome: ...

    @abstractmethod
    def scores(self) -> tuple[list[float], float]:
        """The episode's raw return so far: each agent's, and the team's."""

    def acts_next(self, agent: Any) -> bool:
        """Asked about an agent that was absent for the last step. Only in PettingZoo's envs can one join."""
        return False

    def state(self) -> np.ndarray:
        return np.ravel(self.env.unwrapped.state())


class GymnasiumAdapter(Adapter):
    """One agent; or several, with a Tuple entry each or with arrays stacked by agent."""

    def __init__(
        self, env: gym.Env, recorder: ReturnRecorder, num_agents: int | None, calls_action_masks: bool
    ) -> None:
        self.env = env
        self.recorder = recorder
        self.spaces = find_agents(env, num_agents)
        # The method by which sb3-contrib asks for a mask.
        has_method = calls_action_masks and env.has_wrapper_attr("action_masks")
        method = env.get_wrapper_attr("action_masks") if has_method else None
        self.action_masks = method if callable(method) and not isinstance(env.action_space, gym.spaces.Box) else None

    def reset(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        observation, info = self.env.reset(seed=seed)
        if self.action_masks:
            info = {MASK_KEY: self.action_masks()} | info
        self.gone = np.zeros(self.spaces.num_agents, bool)
        self.returns = np.zeros(self.spaces.num_agents)
        observations = self.spaces.split(observation)
        check_observed(self.spaces.agents, observations, ~self.gone)
        return observations, self.spaces.split_info(info)

    def step(self, actions: list[Any]) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(self.spaces.join(actions))
        if self.action_masks and not np.all(
            terminated
        ):  # nothing follows a termination, and it may not expect the call
            info = {MASK_KEY: self.action_masks()} | info
        if self.spaces.layout == "single":
            terminated = _one_flag(terminated, "terminated")
            truncated = _one_flag(truncated, "truncated")
            ended = terminated or info.get(LIFE_LOST, False)
            return Outcome([observation], (self._one(reward),), (ended,), (truncated,), [info], terminated or truncated)
        gone = self.gone
        if np.size(reward) not in (1, gone.size):
            raise _vector_reward(f"has {np.size(reward)} numbers for {gone.size} agents")
        # A shared reward stays whole for an agent that has left, so that the agents' mean is the team's.
        rewards = read_rewards(reward, gone & (np.size(reward) > 1))
        ended = gone | read_flags(terminated, "terminated", gone)
        cut = read_flags(truncated, "truncated", gone)
        self.gone = ended | cut
        score = self.recorder.episode_return(gone.size)
        self.returns = np.where(gone & (score.size > 1), self.returns, score)
        observations = [None if left else part for left, part in zip(gone, self.spaces.split(observation))]
        check_observed(self.spaces.agents, observations, ~ended)
        infos = self.spaces.split_info(info)
        return Outcome(observations, rewards.tolist(), ended.tolist(), cut.tolist(), infos, bool(self.gone.all()))

    def scores(self) -> tuple[list[float], float]:
        score = self.recorder.episode_return(self.spaces.num_agents)
        returns = score if self.spaces.layout == "single" else self.returns
        return returns.tolist(), float(score[0] if score.size == 1 else returns.sum())

    def _one(self, reward: Any) -> float:
        if isinstance(reward, float):
            return reward
        if (size := np.size(reward)) == 1:
            return read_reward(reward)
        error = _vector_reward(f"has {size} numbers")
        try:
            find_agents(self.env, size)
        except InputError:
            raise error from None
        raise InputError(f"{error} If there is one number for each of {size} agents, set env.num_agents={size}.")


def _vector_reward(detail: str) -> InputError:
    return InputError(
        f"the reward is a vector: it {detail}, and an agent learns from one. "
        "Combine them in a wrapper, as in wrappers.scalar._target_=module:Class."
    )


def _one_flag(flag: Any, name: str) -> bool:
    if flag is True or flag is False:
        return flag
    if np.size(flag) != 1:
        raise InputError(f"`{name}` has {np.size(flag)} values. If the env has several agents, set env.num_agents.")
    return read_flag(flag, name)


def _agents_reward(reward: Any) -> float:
    if not isinstance(reward, float) and np.size(reward) != 1:
        raise _vector_reward(f"has {np.size(reward)} numbers for one agent")
    return read_reward(reward)


class PettingZooAdapter(Adapter):
    def __init__(self, env: Any, time_limit: int | None) -> None:
        self.env = env
        self.time_limit = time_limit
        agents = tuple(env.possible_agents)
        observation_spaces = tuple(map(env.observation_space, agents))
        self.spaces = Spaces("named", agents, observation_spaces, tuple(map(env.action_space, agents)))

    def reset(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        observations, infos = self.env.reset(seed=seed)
        self.returns = [0.0] * self.spaces.num_agents
        self.steps = 0
        self.lingering: set[Any] = set()
        self.acting: set[Any] = set(self.env.agents)
        present = {agent: observations[agent] for agent in self.acting}
        check_observed(list(present), list(present.values()), [True] * len(present))
        return self.spaces.split(present), self.spaces.split_info(infos)

    def step(self, actions: list[Any]) -> Outcome:
        agents = self.spaces.agents
        acting = self.acting
        chosen = {agent: action for agent, action in zip(agents, actions) if agent in acting}
        try:
            observations, rewards, terminated, truncated, infos = self.env.step(chosen)
        except KeyError as error:
            if error.args and error.args[0] in self.lingering:
                raise InputError(
                    f"agent {error.args[0]} has ended, but the env still wants its action. To bring an agent back, "
                    "leave it out of `agents` for the step on which it ends."
                ) from error
            raise
        self.steps += 1
        for agent in acting:
            read_flag(terminated.get(agent, False), "terminated")
            read_flag(truncated.get(agent, False), "truncated")
        # Some envs go on listing an agent that is done. One that they report as under way again is back.
        finished = {agent for agent in agents if terminated.get(agent) or truncated.get(agent)}
        under_way = {agent for agent in self.lingering if agent in observations and agent in terminated}
        self.lingering = ((self.lingering - under_way) | finished) & set(self.env.agents)
        staying = self.acting = set(self.env.agents) - self.lingering
        out_of_time = self.steps == self.time_limit
        earned = [_agents_reward(rewards.get(agent, 0.0)) if agent in acting else 0.0 for agent in agents]
        self.returns = [total + reward for total, reward in zip(self.returns, earned)]
        cut = [agent in acting and (out_of_time or bool(truncated.get(agent))) for agent in agents]
        ended = [
            agent not in acting or bool(terminated.get(agent)) or not (agent in staying or was_cut)
            for agent, was_cut in zip(agents, cut)
        ]
        seen = [observations.get(agent) if agent in acting or agent in staying else None for agent in agents]
        check_observed(agents, seen, [agent in staying and not out_of_time for agent in agents])
        return Outcome(seen, earned, ended, cut, self.spaces.split_info(infos), out_of_time or not staying)

    def scores(self) -> tuple[list[float], float]:
        return self.returns, sum(self.returns)

    def acts_next(self, agent: Any) -> bool:
        return agent in self.acting


class AdapterWrapper(Adapter):
    """Passes everything on to another adapter. A subclass watches `reset` and `step`."""

    def __init__(self, inner: Adapter) -> None:
        self.inner = inner
        self.env = inner.env
        self.spaces = inner.spaces

    def scores(self) -> tuple[list[float], float]:
        return self.inner.scores()

    def acts_next(self, agent: Any) -> bool:
        return self.inner.acts_next(agent)


def find_agents(env: gym.Env, num_agents: int | None) -> Spaces:
    """A Gymnasium env's spaces, by agent. Without `num_agents`, they are split only if all of them can be."""
    observation_space = env.observation_space
    action_space = env.action_space
    if not isinstance(observation_space, gym.Space) or not isinstance(action_space, gym.Space):
        raise InputError(f"the env's spaces are not gymnasium.spaces: {OLD_GYM}")
    layout: Layout = "stacked"
    count = num_agents or getattr(env.unwrapped, "n_agents", None) or getattr(env.unwrapped, "num_agents", None)
    if (
        isinstance(action_space, gym.spaces.Tuple)
        and isinstance(observation_space, gym.spaces.Tuple)
        and len(action_space) == len(observation_space)
    ):
        layout = "tuple"
        count = len(action_space)
    if count and (num_agents != 1 or (layout, count) == ("tuple", 1)):
        try:
            agents = tuple(f"agent_{index}" for index in range(count))
            return Spaces(layout, agents, _unstack_space(observation_space, count), _unstack_space(action_space, count))
        except InputError:
            if num_agents:
                raise
    return Spaces("single", ("agent_0",), (observation_space,), (action_space,))


def _unstack_space(space: gym.Space, count: int) -> tuple[gym.Space, ...]:
    spaces = gym.spaces
    if isinstance(space, spaces.Tuple) and len(space) == count:
        return space.spaces
    if isinstance(space, spaces.Dict):
        parts = {key: _unstack_space(part, count) for key, part in space.spaces.items()}
        return tuple(spaces.Dict({key: part[agent] for key, part in parts.items()}) for agent in range(count))
    if (space.shape or ())[:1] == (count,):
        if isinstance(space, spaces.Box):
            bounds = zip(space.low, space.high)
            return tuple(spaces.Box(np.array(low), np.array(high), dtype=low.dtype.type) for low, high in bounds)
        if isinstance(space, spaces.MultiDiscrete):
            return tuple(space[(agent,)] for agent in range(count))
        if isinstance(space, spaces.MultiBinary):
            return (spaces.MultiBinary(space.shape[1:]) if space.shape[1:] else spaces.Discrete(2),) * count
    raise InputError(f"{space} does not have one entry for each of {count} agents. Check env.num_agents.")
