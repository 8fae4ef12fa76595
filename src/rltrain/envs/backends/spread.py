"""The `native` backend for simple_spread (Lowe et al. 2017): every copy's particles move in a few array operations.

Observations, rewards and random streams equal those of mpe2's env on the `sync` backend.
"""

from typing import Any

import numpy as np

from rltrain.envs.factory import EnvFactory
from rltrain.envs.restore.history import ActionLog, ResetStream
from rltrain.envs.vector import Episode, Restored, Step, VectorEnv
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays

TIME_STEP = 0.1
DAMPING = 0.25
THRUSTS = 5.0 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
TOUCHING_DISTANCE = 0.3
CONTACT_FORCE = 100.0
CONTACT_SOFTNESS = 1e-3


class SpreadEnvs(VectorEnv):
    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int) -> None:
        self.factory = factory
        self.spaces = spaces
        self.num_envs = num_envs
        self.local_ratio = factory.kwargs.get("local_ratio", 0.5)
        self.time_limit = min(factory.kwargs.get("max_cycles", 25), factory.outer_limit or np.inf)
        count = spaces.num_agents
        self.others = np.array([[other for other in range(count) if other != agent] for agent in range(count)], int)
        self.position, self.velocity, self.landmarks = np.zeros((3, num_envs, count, 2))
        self.returns = np.zeros((num_envs, count))
        self.length = 0  # episodes end only at the time limit, so all envs share one length
        self.reset_streams: list[ResetStream] = []

    def reset(self, seed: int) -> Arrays:
        self.reset_streams = [ResetStream(ActionLog(self.factory, seed, index)) for index in range(self.num_envs)]
        return self._begin_episodes()

    def _begin_episodes(self) -> Arrays:
        for index, stream in enumerate(self.reset_streams):
            positions = stream.generator.uniform(-1, 1, (2, self.spaces.num_agents, 2))
            self.position[index], self.landmarks[index] = positions
        self.velocity[:] = self.returns[:] = self.length = 0
        return self._observe()

    def _offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors from each agent to each landmark and to each other agent: [envs, agents, targets, 2]."""
        origin = self.position[:, :, None]
        return self.landmarks[:, None] - origin, self.position[:, self.others] - origin

    def _observe(self) -> Arrays:
        observation = self.spaces.blank(self.num_envs)
        offsets = [offset.reshape(*offset.shape[:2], -1) for offset in self._offsets()]
        features = np.concatenate([self.velocity, self.position, *offsets], axis=2)
        observation["observation"][..., : features.shape[2]] = features  # the rest is communication, which is always 0
        observation["alive"][:] = True
        if "state" in observation:
            observation["state"][:] = observation["observation"].reshape(self.num_envs, 1, -1)
        return observation

    def step(self, actions: np.ndarray) -> Step:
        to_others = self._offsets()[1]
        distance = np.linalg.norm(to_others, axis=-1, keepdims=True)
        overlap = CONTACT_SOFTNESS * np.logaddexp(0, (TOUCHING_DISTANCE - distance) / CONTACT_SOFTNESS)
        force = THRUSTS[actions[..., 0]] - (CONTACT_FORCE * overlap * to_others / distance).sum(axis=2)
        self.position += TIME_STEP * self.velocity
        self.velocity[:] = (1 - DAMPING) * self.velocity + TIME_STEP * force

        to_landmarks, to_others = (np.linalg.norm(offset, axis=-1) for offset in self._offsets())
        uncovered = to_landmarks.min(axis=1).sum(axis=1)
        collisions = (to_others < TOUCHING_DISTANCE).sum(axis=2)
        reward = -(1 - self.local_ratio) * uncovered[:, None] - self.local_ratio * collisions
        self.returns += reward
        self.length += 1

        observation = next_observation = self._observe()
        over = self.length >= self.time_limit
        episodes = []
        if over:
            episodes = [Episode(env, row, sum(row), self.length) for env, row in enumerate(self.returns.tolist())]
            for stream in self.reset_streams:
                stream.end_episode(self.length)
            observation = self._begin_episodes()
        terminated = np.zeros(reward.shape, bool)
        truncated = np.full(reward.shape, over)
        return Step(observation, next_observation, reward.astype(np.float32), terminated, truncated, {}, episodes)

    def save(self) -> list[dict[str, Any]]:
        return [
            {
                **stream.save(),
                "physics": np.array([self.position[index], self.velocity[index], self.landmarks[index]]),
                "return": self.returns[index].tolist(),
                "length": self.length,
            }
            for index, stream in enumerate(self.reset_streams)
        ]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        self.reset_streams = [ResetStream.restore(self.factory, state) for state in saved]
        for index, state in enumerate(saved):
            self.position[index], self.velocity[index], self.landmarks[index] = state["physics"]
            self.returns[index] = state["return"]
            self.length = state["length"]
        return Restored(self._observe())

    def close(self) -> None:
        """Do nothing, since these envs hold no resources."""
