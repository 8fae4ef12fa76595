"""The `native` backend for MuJoCo's planar runners: all copies step in one threaded call.

Observations, rewards, endings and random streams equal those of the Gymnasium env on the `sync` backend.
"""

import inspect
from typing import Any

import mujoco
import mujoco.batch
import numpy as np

from rltrain.envs.factory import EnvFactory
from rltrain.envs.history import History, ResetStream
from rltrain.envs.vector import Episode, Restored, Step, VectorEnv
from rltrain.errors import RunError
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays


class MujocoEnvs(VectorEnv):
    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int, threads: int) -> None:
        self.factory = factory
        self.spaces = spaces
        self.num_envs = num_envs
        # Gymnasium's own env draws the starting states.
        self.template = factory.build().env.unwrapped
        parameters = inspect.signature(type(self.template)).parameters
        self.options = {name: parameter.default for name, parameter in parameters.items()} | factory.kwargs
        self.can_fall = "healthy_z_range" in self.options
        self.skipped = int(self.options["exclude_current_positions_from_observation"])
        self.dt = self.template.dt
        self.time_limit = factory.outer_limit or spaces.time_limit
        (part,) = spaces.actions[0].parts
        assert isinstance(part, ContinuousPart)
        self.motors = part

        self.batch = mujoco.batch.Batch(self.template.model, num_envs, min(threads, num_envs))
        self.position, self.velocity, self.control = map(self.batch.bind, ("qpos", "qvel", "ctrl"))
        self.returns = np.zeros(num_envs)
        self.lengths = np.zeros(num_envs, np.int64)
        self.never = np.zeros(num_envs, bool)
        self.reset_streams: list[ResetStream] = []

    def reset(self, seed: int) -> Arrays:
        self.reset_streams = [ResetStream(History(self.factory, seed, index)) for index in range(self.num_envs)]
        for index in range(self.num_envs):
            self._begin_episode(index)
        return self._observe()

    def _begin_episode(self, index: int) -> None:
        self.template.np_random = self.reset_streams[index].generator
        self.template.reset()
        model = self.template.model
        data = self.template.data
        mujoco.mj_getState(model, data, self.batch.state[index], mujoco.mjtState.mjSTATE_INTEGRATION)
        self.returns[index] = self.lengths[index] = 0

    def _observe(self) -> Arrays:
        velocity = np.minimum(np.maximum(self.velocity, -10), 10) if self.can_fall else self.velocity
        vector = np.concatenate((self.position[:, self.skipped :], velocity), axis=1, dtype=np.float32)
        return {"observation": vector[:, None]}

    def _healthy(self) -> np.ndarray:
        def within(values: np.ndarray, option: str) -> np.ndarray:
            low, high = self.options[option]
            return (low < values) & (values < high)

        healthy = within(self.position[:, 1], "healthy_z_range") & within(self.position[:, 2], "healthy_angle_range")
        if "healthy_state_range" in self.options:
            state = np.concatenate((self.position[:, 2:], self.velocity), axis=1)
            healthy &= within(state, "healthy_state_range").all(axis=1)
        return healthy

    def step(self, actions: np.ndarray) -> Step:
        options = self.options
        self.control[:] = control = self.motors.decode_flat(actions[:, 0])
        start = self.position[:, 0].copy()
        try:
            self.batch.step(nstep=options["frame_skip"])
        except mujoco.batch.SimulationError as error:
            raise RunError(str(error)) from error

        reward = options["forward_reward_weight"] * ((self.position[:, 0] - start) / self.dt)
        terminated = self.never
        if self.can_fall:
            healthy = self._healthy()
            reward += healthy * options["healthy_reward"]
            terminated = ~healthy if options["terminate_when_unhealthy"] else terminated
        reward -= options["ctrl_cost_weight"] * np.add.reduce(control * control, axis=1)
        self.returns += reward
        self.lengths += 1
        truncated = self.lengths == self.time_limit

        next_observation = self._observe()
        episodes = []
        for index in (terminated | truncated).nonzero()[0].tolist():
            score = float(self.returns[index])
            length = int(self.lengths[index])
            episodes.append(Episode(index, [score], score, length))
            self.reset_streams[index].end_episode(length)
            self._begin_episode(index)
        observation = self._observe() if episodes else next_observation
        rewards = reward.astype(np.float32)[:, None]
        return Step(observation, next_observation, rewards, terminated[:, None], truncated[:, None], {}, episodes)

    def save(self) -> list[dict[str, Any]]:
        return [
            {
                **stream.save(),
                "physics": self.batch.state[index].copy(),
                "return": float(self.returns[index]),
                "length": int(self.lengths[index]),
            }
            for index, stream in enumerate(self.reset_streams)
        ]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        self.reset_streams = [ResetStream.restore(self.factory, state) for state in saved]
        for index, state in enumerate(saved):
            self.batch.state[index] = state["physics"]
            self.returns[index] = state["return"]
            self.lengths[index] = state["length"]
        return Restored(self._observe())

    def close(self) -> None:
        self.template.close()
