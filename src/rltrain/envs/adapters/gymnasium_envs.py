"""Adapts a Gymnasium env, which has one agent, or several whose values come in a Tuple or in stacked arrays."""

from contextlib import suppress
from operator import not_, or_
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.adapters.base import Adapter, AdapterStep, Options
from rltrain.envs.adapters.returns import OLD_GYM, VECTOR_REWARD, ReturnRecorder
from rltrain.envs.adapters.step_values import as_list, check_observed, read_flag, read_flags, read_reward
from rltrain.envs.wrappers.built_in import LIFE_LOST
from rltrain.errors import InputError
from rltrain.spaces.agents import Layout, Spaces
from rltrain.spaces.observations import MASK_KEY


class GymnasiumAdapter(Adapter):
    def __init__(
        self, env: gym.Env, recorder: ReturnRecorder, num_agents: int | None, calls_action_masks: bool
    ) -> None:
        self.env = env
        self.recorder = recorder
        self.spaces = find_agents(env, num_agents)
        # sb3-contrib's convention is that the env has an `action_masks` method.
        has_method = calls_action_masks and env.has_wrapper_attr("action_masks")
        method = env.get_wrapper_attr("action_masks") if has_method else None
        self.action_masks = method if callable(method) and not isinstance(env.action_space, gym.spaces.Box) else None

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        observation, info = self.reset_env(seed, options)
        if self.action_masks:
            info = {MASK_KEY: self.action_masks()} | info
        self.has_left = [False] * self.spaces.num_agents
        self.final_returns: dict[int, float] = {}  # of the agents that have left
        observations = self.spaces.split(observation)
        check_observed(self.spaces.agents, observations, [True] * len(observations))
        return observations, self.spaces.split_info(info)

    def step(self, actions: list[Any]) -> AdapterStep:
        is_single = self.spaces.layout == "single"
        action = actions[0] if is_single else self.spaces.join(actions)
        observation, reward, terminated, truncated, info = self.env.step(action)
        # No action follows a termination, and the env may not expect the call then.
        if self.action_masks and not np.all(terminated):
            info = {MASK_KEY: self.action_masks()} | info
        if not is_single:
            return self._split_step(observation, reward, terminated, truncated, info)
        if terminated is not False:
            terminated = _scalar_flag(terminated, "terminated")
        if truncated is not False:
            truncated = _scalar_flag(truncated, "truncated")
        if not isinstance(reward, float):
            reward = self._scalar_reward(reward)
        ended = terminated or info.get(LIFE_LOST, False)
        return AdapterStep([observation], (reward,), (ended,), (truncated,), [info], terminated or truncated)

    def _split_step(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> AdapterStep:
        had_left = self.has_left
        count = len(had_left)
        if len(rewards := as_list(reward)) not in (1, count):
            raise InputError(VECTOR_REWARD.format(f"has {len(rewards)} numbers for {count} agents"))
        if len(rewards) == 1:
            # An agent that has left still gets a team reward, so that the mean over agents equals the team's reward.
            rewards = [read_reward(rewards[0])] * count
        else:
            rewards = [0.0 if left else read_reward(value) for value, left in zip(rewards, had_left)]
        ended = list(map(or_, had_left, read_flags(terminated, "terminated", had_left)))
        timed_out = read_flags(truncated, "truncated", had_left)
        self.has_left = list(map(or_, ended, timed_out))
        if self.has_left != had_left and (score := self.recorder.episode_return(count)).size > 1:
            leaving = [agent for agent in range(count) if self.has_left[agent] and not had_left[agent]]
            self.final_returns |= {agent: float(score[agent]) for agent in leaving}
        observations = [None if left else part for left, part in zip(had_left, self.spaces.split(observation))]
        check_observed(self.spaces.agents, observations, map(not_, ended))
        return AdapterStep(observations, rewards, ended, timed_out, self.spaces.split_info(info), all(self.has_left))

    def scores(self) -> tuple[list[float], float]:
        score = self.recorder.episode_return(self.spaces.num_agents).tolist()
        if len(score) == 1:
            return score * self.spaces.num_agents, score[0]
        returns = [self.final_returns.get(agent, value) for agent, value in enumerate(score)]
        return returns, float(np.sum(returns))

    def _scalar_reward(self, reward: Any) -> float:
        if (size := len(as_list(reward))) == 1:
            return read_reward(reward)
        message = VECTOR_REWARD.format(f"has {size} numbers")
        with suppress(InputError):
            find_agents(self.env, size)
            message += f" If there is one number for each of {size} agents, set env.num_agents={size}."
        raise InputError(message)


def _scalar_flag(flag: Any, name: str) -> bool:
    if (size := len(as_list(flag))) != 1:
        raise InputError(f"`{name}` has {size} values. If the env has several agents, set env.num_agents.")
    return read_flag(flag, name)


def find_agents(env: gym.Env, num_agents: int | None) -> Spaces:
    """Split a Gymnasium env's spaces by agent. Without `num_agents`, spaces that cannot be split mean one agent."""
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
