"""Records a policy's episodes as a Minari dataset, in the form that episodes.py reads."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.data.datasets.episodes import ALIVE, TRUNCATED, at_step
from rltrain.data.datasets.loading import whole_space
from rltrain.data.datasets.saving import save_dataset
from rltrain.envs.adapters.base import Adapter, AdapterStep, AdapterWrapper, Options
from rltrain.spaces.agents import find_entry
from rltrain.spaces.observations import MASK_KEY, Arrays
from rltrain.system.imports import import_extra


class Recorder(AdapterWrapper):
    """Wraps one env, and records the raw steps of its finished episodes."""

    def __init__(self, inner: Adapter) -> None:
        super().__init__(inner)
        inner.spaces.refuse_variable_sets("a Minari dataset")
        self.episodes: list[Any] = []

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        observations, infos = self.inner.reset(seed, options)
        self.observations: list[list[Any]] = []
        self.infos: list[list[Any]] = []
        self.alive: list[list[bool]] = []
        self.actions: list[list[Any]] = []
        self.rewards: list[float] = []
        self.truncated: list[Any] = [[False] * len(observations)]
        self._record_observations(observations, infos, [False] * len(observations))
        return observations, infos

    def _record_observations(self, observations: list[Any], infos: list[Any], done: Any) -> None:
        observed = [
            at_step(gym.vector.utils.create_empty_array(space, 1), 0) if observation is None else observation
            for observation, space in zip(observations, self.spaces.observation_spaces)
        ]
        self.observations.append(deepcopy(observed))
        self.infos.append(deepcopy(infos))
        self.alive.append([observation is not None and not left for observation, left in zip(observations, done)])

    def step(self, actions: list[Any]) -> AdapterStep:
        self.actions.append(deepcopy(actions))
        outcome = self.inner.step(actions)
        self.rewards.append(float(np.mean(outcome.rewards)))
        self.truncated.append(np.logical_and(outcome.truncated, np.logical_not(outcome.terminated)))
        # The env reports an agent that has just joined as terminated, for the step that it missed.
        joins = [ended and self.acts_next(agent) for agent, ended in zip(self.spaces.agents, outcome.terminated)]
        done = np.logical_or(outcome.terminated, outcome.truncated) & np.logical_not(joins)
        self._record_observations(outcome.observations, outcome.infos, done)
        if outcome.over:
            self._end_episode(all(outcome.terminated))
        return outcome

    def _end_episode(self, terminated: bool) -> None:
        spaces = self.spaces
        last = np.arange(len(self.rewards)) == len(self.rewards) - 1
        infos: dict[str, Any] = self._numeric_infos()
        if spaces.layout != "single":
            infos |= {ALIVE: np.array(self.alive), TRUNCATED: np.array(self.truncated)}
        if spaces.masked and any(find_entry(MASK_KEY, None, info) is not None for step in self.infos for info in step):
            infos[MASK_KEY] = self._masks()
        episode = import_extra("minari.data_collector", "imitation").EpisodeBuffer(
            observations=self._stack(self.observations, spaces.observation_spaces),
            actions=self._stack(self.actions, spaces.action_spaces),
            rewards=self.rewards,
            terminations=list(last & terminated),
            truncations=list(last & (not terminated)),
            infos=infos,
        )
        self.episodes.append(episode)

    def _stack(self, steps: list[list[Any]], parts: tuple[gym.Space, ...]) -> Any:
        utils: Any = gym.vector.utils
        stacked = [
            utils.concatenate(space, values, utils.create_empty_array(space, len(steps)))
            for space, values in zip(parts, zip(*steps))
        ]
        if self.spaces.layout == "named":
            return dict(zip(map(str, self.spaces.agents), stacked))
        return stacked[0] if self.spaces.layout == "single" else tuple(stacked)

    def _masks(self) -> Any:
        """Return the episode's action masks in one standard form, however and whenever the env gave them."""
        by_agent = [self._masks_of(agent) for agent in range(self.spaces.num_agents)]
        if self.spaces.layout == "single":
            return by_agent[0]
        if all(isinstance(masks, np.ndarray) and masks.shape == np.shape(by_agent[0]) for masks in by_agent):
            return np.stack(by_agent, axis=1)
        return dict(zip(map(str, self.spaces.agents), by_agent))

    def _masks_of(self, agent: int) -> Any:
        """Return one agent's masks: [steps + 1, options] for each discrete action part, nested as the action is."""
        masks: dict[str, Any] = {}
        for part, slot in self.spaces.actions[agent].discrete_parts():
            allowed = np.repeat(slot.usable[None, agent], len(self.observations), axis=0)
            for row, observations, infos in zip(allowed, self.observations, self.infos):
                if (mask := find_entry(MASK_KEY, observations[agent], infos[agent])) is not None:
                    part.restrict(row, mask)
            *outer, name = MASK_KEY, *map(str, part.path)
            holder = masks
            for key in outer:
                holder = holder.setdefault(key, {})
            holder[name] = allowed[:, : part.size][:, slot.usable[agent, : part.size]].astype(np.int8)
        return masks[MASK_KEY]

    def _numeric_infos(self) -> Arrays:
        """Return the info entries that are numbers of one shape at every step. An absent agent gets zeros.

        So does the reset for an entry that only steps give, such as a cost.
        """
        kept = {}
        for key, first in next(info for info in self.infos[1] if info is not None).items():
            if key == MASK_KEY and self.spaces.masked:
                continue
            values = [[np.zeros_like(first) if info is None else info.get(key) for info in step] for step in self.infos]
            values[0] = [np.zeros_like(first) if value is None else value for value in values[0]]
            if all(np.shape(value) == np.shape(first) for step in values for value in step):
                array = np.array(values)
                if array.dtype.kind in "biuf":
                    kept[key] = array[:, 0] if self.spaces.layout == "single" else array
        return kept

    def save(self, identifier: str, algorithm: str) -> Path:
        spaces = self.spaces
        return save_dataset(
            identifier,
            self.episodes,
            observation_space=whole_space(spaces, spaces.observation_spaces),
            action_space=whole_space(spaces, spaces.action_spaces),
            algorithm_name=algorithm,
            data_format="hdf5",
            jpeg_encoding=False,
        )
