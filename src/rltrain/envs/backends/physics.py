"""The base class of the native single-agent backends. It handles episodes, initial states and checkpoints."""

from abc import abstractmethod
from typing import Any

import numpy as np

from rltrain.envs.backends.info_tallies import InfoTallies
from rltrain.envs.building.construction import build_env
from rltrain.envs.factory import EnvFactory
from rltrain.envs.restore.history import ActionLog, ResetStream
from rltrain.envs.vector import Episode, Restored, Step, VectorEnv
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays


class PhysicsEnvs(VectorEnv):
    """Observations, rewards, endings and random streams equal those of the Gymnasium env on the `sync` backend."""

    physics: np.ndarray  # the full simulator state of each env
    stays_finite = True

    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int) -> None:
        self.factory = factory
        self.spaces = spaces
        self.num_envs = num_envs
        # One real Gymnasium env samples the initial states for all the copies.
        self.template = build_env(factory).env.unwrapped
        self.time_limit = factory.outer_limit or spaces.time_limit
        self.returns = np.zeros(num_envs)
        self.lengths = np.zeros(num_envs, np.int64)
        self.reset_streams: list[ResetStream] = []
        self.tallies = InfoTallies(factory.episode_info, num_envs)

    @abstractmethod
    def copy_template(self, index: int) -> None:
        """Copy the template env's state into env `index`."""

    @abstractmethod
    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply `actions` [envs, size], and return each env's reward and whether it has terminated."""

    @abstractmethod
    def observe(self) -> np.ndarray:
        """Return the observations as a new float32 array [envs, size]."""

    def info(self) -> Arrays:
        """Return the latest step's info entries, each with a value for every env."""
        return {}

    def info_names(self) -> list[str]:
        return sorted(self.info())

    def reset(self, seed: int) -> Arrays:
        self.reset_streams = [ResetStream(ActionLog(self.factory, seed, index)) for index in range(self.num_envs)]
        for index in range(self.num_envs):
            self._begin_episode(index)
        return self._observation()

    def _begin_episode(self, index: int) -> None:
        self.template.np_random = self.reset_streams[index].generator
        self.template.reset()
        self.copy_template(index)
        self.returns[index] = self.lengths[index] = 0
        self.tallies.begin_episode(index)

    def _observation(self) -> Arrays:
        return {"observation": self.observe()[:, None]}

    def step(self, actions: np.ndarray) -> Step:
        reward, terminated = self.advance(actions[:, 0])
        self.returns += reward
        self.lengths += 1
        truncated = self.lengths == self.time_limit
        if self.tallies.reductions:
            self.tallies.add(self.info())

        next_observation = self._observation()
        episodes = []
        for index in (terminated | truncated).nonzero()[0].tolist():
            score = float(self.returns[index])
            length = int(self.lengths[index])
            episodes.append(Episode(index, [score], score, length, self.tallies.result(index)))
            self.reset_streams[index].end_episode(length)
            self._begin_episode(index)
        observation = self._observation() if episodes else next_observation
        rewards = reward.astype(np.float32)[:, None]
        return Step(observation, next_observation, rewards, terminated[:, None], truncated[:, None], {}, episodes)

    def save(self) -> list[dict[str, Any]]:
        return [
            {
                **stream.save(),
                **self.tallies.save(index),
                "physics": self.physics[index].copy(),
                "return": float(self.returns[index]),
                "length": int(self.lengths[index]),
            }
            for index, stream in enumerate(self.reset_streams)
        ]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        self.reset_streams = [ResetStream.restore(self.factory, state) for state in saved]
        for index, state in enumerate(saved):
            self.physics[index] = state["physics"]
            self.returns[index] = state["return"]
            self.lengths[index] = state["length"]
            self.tallies.restore(index, state)
        return Restored(self._observation())

    def close(self) -> None:
        self.template.close()
