"""Steps the envs with the policy, and gathers the steps into rollouts."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.engine.devices import to_device
from rltrain.engine.randomness import Random
from rltrain.envs.history import MAX_ACTIONS
from rltrain.envs.vector import Episode, Step, VectorEnv
from rltrain.errors import DivergedError, RunError
from rltrain.maths.trees import Tensors, tree_map, zero_where
from rltrain.replay.rollout import Rollout
from rltrain.seeding import derive_seed
from rltrain.spaces.observations import Arrays
from rltrain.system.global_random import get_states, set_states
from rltrain.training.rollout_buffer import RolloutBuffer


class Collector:
    """A `deterministic` one takes the policy's best actions."""

    def __init__(
        self, algorithm: Algorithm, envs: VectorEnv, seed: int, compiled: bool = True, deterministic: bool = False
    ) -> None:
        self.algorithm = algorithm
        self.envs = envs
        self.seed = seed
        self.deterministic = deterministic
        self.device = algorithm.context.device
        self.spaces = algorithm.spaces
        self.random = Random(derive_seed(seed, "acting"), self.device)
        self.act = algorithm.context.compiler(self._act) if compiled else self._act
        self.float_fields = [name for name, (_, dtype) in self.spaces.fields.items() if dtype == np.float32]
        self.episodes: list[Episode] = []  # finished, and not yet taken by the caller
        self.steps = 0  # of each env
        self.env_seconds = 0.0

    def restart(self, attempt: int = 0) -> None:
        """Begin new episodes in every env."""
        self.observation = self.envs.reset(derive_seed(self.seed, "envs", attempt))
        self._check_observation(self.observation)
        self.state = self.algorithm.initial_state(self.envs.num_envs)

    def _act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensors]:
        action, state = self.algorithm.act(observation, state, noise)
        return action, self.algorithm.env_action(action), state

    def draw_noise(self, steps: int) -> tuple[Tensor | None, ...]:
        if self.deterministic:
            return (None,) * steps
        return self.algorithm.noise(self.random, steps, self.envs.num_envs).unbind()

    def step(self, noise: Tensor | None) -> tuple[Tensor, Step]:
        action, env_action, self.state = self.act(to_device(self.observation, self.device), self.state, noise)
        sent = env_action.numpy(force=True)
        if self.spaces.continuous and not _finite(sent):
            raise DivergedError("the policy's action is not finite. Lower algo.lr, or normalise the observations.")
        start = time.perf_counter()
        step = self.envs.step(sent)
        self.env_seconds += time.perf_counter() - start
        self.steps += 1

        self._check_observation(step.next_observation)
        if not _finite(step.reward):
            env, agent = np.argwhere(~np.isfinite(step.reward))[0]
            raise RunError(f"env {env} gave {step.reward[env, agent]} as its reward at its step {self.steps}.")
        if step.episodes:
            self._check_observation(step.observation)
            self.episodes += step.episodes
        if self.state and (done := step.terminated | step.truncated).any():
            self.state = zero_where(torch.from_numpy(done).to(self.device), self.state)
        self.observation = step.observation
        return action, step

    def collect(self, horizon: int) -> Rollout:
        buffer = RolloutBuffer(horizon, self.state)
        for noise in self.draw_noise(horizon):
            buffer.add(self.observation, *self.step(noise))
        return buffer.finish(self.device)

    def _check_observation(self, observation: Arrays) -> None:
        for name in self.float_fields:
            if not _finite(observation[name]):
                env, agent, column, *_ = index = tuple(np.argwhere(~np.isfinite(observation[name]))[0])
                field = self.spaces.name_at(name, agent, column)
                raise RunError(f"env {env} gave {observation[name][index]} in {field} at its step {self.steps}.")

    def save(self) -> dict[str, Any]:
        return {
            "envs": self.envs.save(),
            "observation": self.observation,
            "state": tree_map(Tensor.cpu, self.state),
            "random": self.random.generator.get_state(),
            "global_streams": get_states(),
            "steps": self.steps,
            "episodes": [list(episode) for episode in self.episodes],
        }

    def restore(self, saved: dict[str, Any], may_replay: bool) -> tuple[str | None, bool]:
        """Go back to a saved state. Returns why that is not exact, or None, and whether the envs must `restart`."""
        self.random.generator.set_state(saved["random"])
        self.steps = saved["steps"]
        self.episodes = [Episode(*episode) for episode in saved["episodes"]]
        reason, must_restart = self._restore_envs(saved, may_replay)
        if must_restart:
            self.envs.restore_lasting_state(saved["envs"])
        else:
            self.state = tree_map(lambda tensor: tensor.to(self.device), saved["state"])
        set_states(saved["global_streams"] or {})
        return reason, must_restart

    def _restore_envs(self, saved: dict[str, Any], may_replay: bool) -> tuple[str | None, bool]:
        if any("actions" in env and env["actions"] is None for env in saved["envs"]):
            too_long = f"an episode is longer than {MAX_ACTIONS:,} steps"
            return too_long if may_replay else "env.replay_actions is false", True
        try:
            self.observation, difference = self.envs.restore(saved["envs"])
        except RunError:  # an env that has gone another way may well reject the stored actions
            return "the env failed while its actions were replayed", True
        if all(np.array_equal(self.observation[name], field) for name, field in saved["observation"].items()):
            return difference, False
        return " and ".join(filter(None, [difference, "replaying the env's actions led to another observation"])), True


def _finite(array: np.ndarray) -> bool:
    # The sum of squares is the quick test; only an overflow needs the second.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())
