"""Steps the envs with the policy, and gathers the steps into rollouts."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.collection.actor import Actor
from rltrain.collection.reward_tally import RewardTally
from rltrain.collection.rollout_buffer import RolloutBuffer
from rltrain.compile.compiler import Compiler
from rltrain.data.rollout import Rollout
from rltrain.envs.episode_table import joined
from rltrain.envs.restore.history import MAX_ACTIONS
from rltrain.envs.vector import Episode, Step, VectorEnv
from rltrain.errors import DivergedError, RunError
from rltrain.maths.trees import Tensors, take, tree_map, zero_where
from rltrain.runtime.randomness import Random
from rltrain.runtime.transfers import HOST, Group, all_to_device, to_device, with_host_copy
from rltrain.seeding import derive_seed
from rltrain.spaces.observations import Arrays
from rltrain.system.global_random import get_states, set_states


class Collector:
    """Steps envs with an actor, taking greedy actions if `deterministic`. With a `compiler`, acting is compiled."""

    def __init__(
        self, actor: Actor, envs: VectorEnv, seed: int, compiler: Compiler | None = None, deterministic: bool = False
    ) -> None:
        self.actor = actor
        self.envs = envs
        self.is_on_host = envs.is_on_host
        self.seed = seed
        self.deterministic = deterministic
        self.device = actor.acting_device
        self.spaces = actor.spaces
        self.random = Random(derive_seed(seed, "acting"), self.device)
        self.act = compiler(self._act, f"{type(actor).__name__}.act") if compiler else self._act
        self.float_fields = [name for name, (_, dtype) in self.spaces.fields.items() if dtype == np.float32]
        self.uploads_images = self.is_on_host and self.device != HOST and bool(self.spaces.images)
        self.episodes: list[Episode] = []  # finished, and not yet taken by the caller
        self.tables: list[Sequence[Episode]] = []  # later ones, from a simulator
        self.log: dict[str, tuple[float, int]] = {}  # the sum and count of each number that a simulator logs
        self.rewards = RewardTally()
        self.steps = 0  # the steps that each env has taken
        self.env_seconds = 0.0

    def restart(self, attempt: int = 0) -> None:
        """Begin new episodes in every env."""
        self.reset_envs(derive_seed(self.seed, "envs", attempt))

    def reset_envs(self, seed: int) -> None:
        self.begin_with(self.envs.reset(seed))

    def begin_with(self, observation: Arrays) -> None:
        """Take the first observation of envs that have just been reset."""
        self._set_observation(observation)
        self._check_observation(on_host(self.observation))
        self.state = self.actor.initial_state(self.envs.num_envs)

    def _set_observation(self, observation: Arrays) -> None:
        self.observation = observation
        self.on_device = to_device(observation, self.device)

    def _act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensors]:
        action, state = self.actor.act(observation, state, noise)
        return action, self.actor.env_action(action), state

    def draw_noise(self, steps: int) -> tuple[Tensor | None, ...]:
        if self.deterministic:
            return (None,) * steps
        return self.actor.noise(self.random, steps, self.envs.num_envs).unbind()

    def step(self, noise: Tensor | None) -> tuple[Tensor, Step]:
        action, step = self._take_step(noise)
        self._receive(step)
        return action, step

    def _take_step(self, noise: Tensor | None) -> tuple[Tensor, Step]:
        action, env_action, self.state = self.act(self.on_device, self.state, noise)
        if self.is_on_host:
            env_action = (env_action if env_action.is_cpu else env_action.cpu()).numpy()
        step = self.step_envs(env_action)
        self.episodes += step.episodes
        return action, step

    def step_envs(self, env_action: Any) -> Step:
        """Step the envs, and check the values. A simulator on a device is not checked here, since that needs a sync."""
        self.steps += 1
        envs = self.envs
        if self.is_on_host:
            self._check_action(env_action)
        start = time.perf_counter()
        step = envs.step(env_action)
        self.env_seconds += time.perf_counter() - start
        if self.is_on_host and not envs.stays_finite:
            self._check_step(step.next_observation, step.reward)
            if step.observation is not step.next_observation:
                self._check_observation(step.observation)
        return step

    def _receive(self, step: Step, *columns: Group) -> list[Tensors]:
        """Move the next observation and any `columns` to the device in one copy, and reset ended hidden states."""
        self.observation = step.observation
        if not (self.state or columns):
            self.on_device = to_device(step.observation, self.device)
            return []
        done = step.terminated | step.truncated if self.state else None
        endings = {} if done is None or (self.is_on_host and not done.any()) else {"done": done}
        self.on_device, ended, *device_columns = all_to_device([step.observation, endings, *columns], self.device)
        if ended:
            self.state = zero_where(ended["done"], self.state)
        return device_columns

    def _receive_images(self, step: Step, columns: list[Any], seen: list[Tensors]) -> list[Tensors]:
        """Do as `_receive`, but reuse the images that were uploaded to act on, and add only episodes' final ones."""
        before, after, _, outcomes = columns
        images = {part.field: (before.pop(part.field), after.pop(part.field)) for part in self.spaces.images}
        ended = np.nonzero((outcomes["terminated"] | outcomes["truncated"]).any(2))
        finals = {name: next_images[ended] for name, (_, next_images) in images.items()}
        *received, finals, places = self._receive(step, *columns, finals, dict(zip(("steps", "envs"), ended)))
        for name, sources in images.items():
            frames = torch.stack([observation[name] for observation in (*seen, self.on_device)])
            sides = frames[:-1], frames[1:].index_put((places["steps"], places["envs"]), finals[name])
            for fields, side, source in zip(received, sides, sources):
                fields[name] = with_host_copy(side, torch.from_numpy(source))
        return received

    def collect(self, horizon: int) -> Rollout:
        buffer = RolloutBuffer(self.observation)
        seen = []
        for noise in self.draw_noise(horizon):
            if buffer.steps:
                self._receive(buffer.steps[-1])
            if self.uploads_images:
                seen.append(self.on_device)
            buffer.states.append(self.state)
            action, step = self._take_step(noise)
            buffer.actions.append(action)
            buffer.steps.append(step)
        columns = buffer.columns()
        self.rewards.add(columns[-1]["reward"])
        rollout = buffer.finish(*(self._receive_images(step, columns, seen) if seen else self._receive(step, *columns)))
        if not self.is_on_host:
            self._check_rollout(rollout)
        if table := self.envs.take_episodes():
            self.tables.append(table)
        for name, (total, count) in self.envs.take_log().items():
            earlier_total, earlier_count = self.log.get(name, (0.0, 0))
            self.log[name] = earlier_total + total, earlier_count + count
        return rollout

    def take_episodes(self) -> Sequence[Episode]:
        episodes = joined([self.episodes, *self.tables, self.envs.take_episodes()])
        self.episodes, self.tables = [], []
        return episodes

    def take_log(self) -> dict[str, float]:
        """Return the mean of each number that the simulator has logged since the last call."""
        means = {f"env/{name}": total / count for name, (total, count) in self.log.items() if count}
        self.log = {}
        return means

    def _check_rollout(self, rollout: Rollout) -> None:
        """Check a whole rollout on its device with one sync, and report its first step that is not finite."""
        sides = rollout.observation, rollout.next_observation
        columns = [*(side[name] for side in sides for name in self.float_fields), rollout.action, rollout.reward]
        is_finite = torch.stack([column.isfinite().flatten(1).all(1) for column in columns]).all(0).tolist()
        if not all(is_finite):
            index = is_finite.index(False)
            self.steps -= len(is_finite) - 1 - index
            self._check_observation(on_host(take(rollout.observation, index)))
            self._check_action(on_host(rollout.action[index]))
            self._check_step(on_host(take(rollout.next_observation, index)), on_host(rollout.reward[index]))

    def _check_action(self, action: np.ndarray) -> None:
        if self.spaces.continuous and not _finite(action):
            raise DivergedError("the policy's action is not finite. Lower algo.lr, or normalise the observations.")

    def _check_step(self, next_observation: Arrays, reward: np.ndarray) -> None:
        self._check_observation(next_observation)
        if not _finite(reward):
            env, agent = np.argwhere(~np.isfinite(reward))[0]
            raise RunError(f"env {env} gave {reward[env, agent]} as its reward at its step {self.steps}.")

    def _check_observation(self, observation: Arrays) -> None:
        for name in self.float_fields:
            if not _finite(observation[name]):
                index = tuple(np.argwhere(~np.isfinite(observation[name]))[0])
                env, agent, column = index[:3]
                field = self.spaces.name_at(name, agent, column)
                raise RunError(f"env {env} gave {observation[name][index]} in {field} at its step {self.steps}.")

    def save(self) -> dict[str, Any]:
        return {
            "envs": self.envs.save(),
            "observation": on_host(self.observation),
            "state": tree_map(Tensor.cpu, self.state),
            **self.random.save(),
            "global_streams": get_states(),
            "steps": self.steps,
            "episodes": [list(episode) for part in (self.episodes, *self.tables) for episode in part],
            "log": self.log,
            "rewards": self.rewards.save(),
        }

    def restore(self, saved: dict[str, Any], may_replay: bool, has_changed: bool = False) -> tuple[str | None, bool]:
        """Restore a saved state. Return why the result is inexact (or None), and whether the envs must `restart`."""
        self.random.load(saved)
        self.steps = saved["steps"]
        self.episodes = [Episode(*episode) for episode in saved["episodes"]]
        self.tables = []
        self.log = saved["log"]
        self.rewards = RewardTally(*saved["rewards"])
        reason, must_restart = ("the env has changed", True) if has_changed else self._restore_envs(saved, may_replay)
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
        except RunError:  # an env that has diverged may reject the stored actions
            return "the env failed while its actions were replayed", True
        if observation is None:
            return difference, True
        self._set_observation(observation)
        restored = on_host(observation)
        if all(np.array_equal(restored[name], field) for name, field in saved["observation"].items()):
            return difference, False
        return " and ".join(filter(None, [difference, "replaying the env's actions led to another observation"])), True


def on_host(fields: Any) -> Any:
    return tree_map(lambda tensor: tensor.numpy(force=True), fields)


def _finite(array: np.ndarray) -> bool:
    # The sum of squares is a fast test. The second test is needed only if that sum overflows.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())
