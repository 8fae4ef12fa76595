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
from rltrain.maths.trees import Tensors, take, tree_map, zero_where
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
        self.log: dict[str, tuple[float, int]] = {}  # the same for a simulator's own numbers: sums and counts
        self.steps = 0  # of each env
        self.env_seconds = 0.0

    def restart(self, attempt: int = 0) -> None:
        """Begin new episodes in every env."""
        self.observation = self.envs.reset(derive_seed(self.seed, "envs", attempt))
        self._check_observation(_on_host(self.observation))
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
        self.steps += 1
        step = self._step_on_host(env_action) if self.envs.is_on_host else self._step_on_device(env_action)
        self.observation = step.observation
        return action, step

    def _step_envs(self, env_action: Any) -> Step:
        start = time.perf_counter()
        step = self.envs.step(env_action)
        self.env_seconds += time.perf_counter() - start
        return step

    def _step_on_host(self, env_action: Tensor) -> Step:
        sent = env_action.numpy(force=True)
        self._check_action(sent)
        step = self._step_envs(sent)
        self._check_outcome(step.next_observation, step.reward)
        if step.observation is not step.next_observation:
            self._check_observation(step.observation)
        self.episodes += step.episodes
        if self.state and (done := step.terminated | step.truncated).any():
            self.state = zero_where(torch.from_numpy(done).to(self.device), self.state)
        return step

    def _step_on_device(self, env_action: Tensor) -> Step:
        """Nothing here makes the host wait, so the values are checked only once the rollout is whole."""
        step: Any = self._step_envs(env_action)
        if self.state:
            self.state = zero_where((step.terminated | step.truncated).to(self.device), self.state)
        return step

    def collect(self, horizon: int) -> Rollout:
        buffer = RolloutBuffer(horizon, self.state)
        for noise in self.draw_noise(horizon):
            buffer.states.append(self.state)
            buffer.add(self.observation, *self.step(noise))
        rollout = buffer.finish(self.device)
        if not self.envs.is_on_host:
            self._check_rollout(rollout)
        self.episodes += self.envs.take_episodes()
        for name, (total, count) in self.envs.take_log().items():
            earlier_total, earlier_count = self.log.get(name, (0.0, 0))
            self.log[name] = earlier_total + total, earlier_count + count
        return rollout

    def take_episodes(self) -> list[Episode]:
        episodes = self.episodes + self.envs.take_episodes()
        self.episodes = []
        return episodes

    def take_log(self) -> dict[str, float]:
        """The mean of each of a simulator's own numbers, since the last call."""
        means = {f"env/{name}": total / count for name, (total, count) in self.log.items() if count}
        self.log = {}
        return means

    def _check_rollout(self, rollout: Rollout) -> None:
        seen = [each[name] for each in (rollout.observation, rollout.next_observation) for name in self.float_fields]
        columns = [*seen, rollout.action, rollout.reward]
        is_finite = torch.stack([column.isfinite().flatten(1).all(1) for column in columns]).all(0).tolist()
        if not all(is_finite):
            index = is_finite.index(False)
            self.steps -= len(is_finite) - 1 - index
            self._check_observation(_on_host(take(rollout.observation, index)))
            self._check_action(rollout.action[index].numpy(force=True))
            self._check_outcome(
                _on_host(take(rollout.next_observation, index)), rollout.reward[index].numpy(force=True)
            )

    def _check_action(self, action: np.ndarray) -> None:
        if self.spaces.continuous and not _finite(action):
            raise DivergedError("the policy's action is not finite. Lower algo.lr, or normalise the observations.")

    def _check_outcome(self, next_observation: Arrays, reward: np.ndarray) -> None:
        self._check_observation(next_observation)
        if not _finite(reward):
            env, agent = np.argwhere(~np.isfinite(reward))[0]
            raise RunError(f"env {env} gave {reward[env, agent]} as its reward at its step {self.steps}.")

    def _check_observation(self, observation: Arrays) -> None:
        for name in self.float_fields:
            if not _finite(observation[name]):
                env, agent, column, *_ = index = tuple(np.argwhere(~np.isfinite(observation[name]))[0])
                field = self.spaces.name_at(name, agent, column)
                raise RunError(f"env {env} gave {observation[name][index]} in {field} at its step {self.steps}.")

    def save(self) -> dict[str, Any]:
        return {
            "envs": self.envs.save(),
            "observation": _on_host(self.observation),
            "state": tree_map(Tensor.cpu, self.state),
            "random": self.random.generator.get_state(),
            "global_streams": get_states(),
            "steps": self.steps,
            "episodes": [list(episode) for episode in self.episodes],
            "log": self.log,
        }

    def restore(self, saved: dict[str, Any], may_replay: bool) -> tuple[str | None, bool]:
        """Go back to a saved state. Returns why that is not exact, or None, and whether the envs must `restart`."""
        self.random.generator.set_state(saved["random"])
        self.steps = saved["steps"]
        self.episodes = [Episode(*episode) for episode in saved["episodes"]]
        self.log = saved["log"]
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
            observation, difference = self.envs.restore(saved["envs"])
        except RunError:  # an env that has gone another way may well reject the stored actions
            return "the env failed while its actions were replayed", True
        if observation is None:
            return difference, True
        self.observation = observation
        found = _on_host(observation)
        if all(np.array_equal(found[name], field) for name, field in saved["observation"].items()):
            return difference, False
        return " and ".join(filter(None, [difference, "replaying the env's actions led to another observation"])), True


def _on_host(fields: Any) -> Arrays:
    return tree_map(lambda tensor: tensor.numpy(force=True), fields)


def _finite(array: np.ndarray) -> bool:
    # The sum of squares is the quick test; only an overflow needs the second.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())
