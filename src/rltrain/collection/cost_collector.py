"""Collects under `constraints`: it plays some episodes greedily, and passes their costs to the Lagrangian."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.extensions.constraints import TICKS, Lagrangian
from rltrain.collection.collector import Collector
from rltrain.collection.taught_collector import TaughtCollector
from rltrain.compile.compiler import Compiler
from rltrain.data.costs import CostTally
from rltrain.data.rollout import Rollout
from rltrain.envs.vector import Step, VectorEnv
from rltrain.errors import InputError, RunError
from rltrain.maths.trees import Tensors
from rltrain.runtime.transfers import host_copy, send

# One episode in this many is greedy. Replay can learn from those episodes too, so it affords more of them.
GREEDY_PERIOD = 8
GREEDY_PERIOD_WITH_REPLAY = 3
# The tally also sums a cost of 1 for each step, which gives the lengths of episodes. No limit can have this name.
LENGTH = ""


class CostCollector(Collector):
    def __init__(self, algorithm: Algorithm, envs: VectorEnv, seed: int, compiler: Compiler, total_steps: int) -> None:
        super().__init__(algorithm, envs, seed, compiler)
        self.algorithm = algorithm
        self.total_steps = total_steps
        self.ranks = algorithm.context.ranks
        (self.lagrangian,) = (each for each in algorithm.extensions.reward_transforms if isinstance(each, Lagrangian))
        self.tally = CostTally([*self.lagrangian.multipliers, LENGTH], envs.num_envs)
        self.period = GREEDY_PERIOD_WITH_REPLAY if algorithm.settings.learns_from_replay else GREEDY_PERIOD
        # The envs take turns, since they may differ. Each counts its episodes from another number, and 0 is greedy.
        self.turns = -(torch.arange(envs.num_envs, device=self.device) + 1 + self.ranks.rank) % self.period
        # While a replay algorithm warms up, all its actions stay random.
        self.warming_up: Tensor = getattr(algorithm, "warming_up", torch.tensor(False, device=self.device))

    def restart(self, attempt: int = 0) -> None:
        super().restart(attempt)
        self.tally.running[:] = 0

    def _act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensors]:
        is_greedy = (self.turns == 0) & ~self.warming_up

        def choose(greedy: Tensor, sampled: Tensor) -> Tensor:
            return torch.where(is_greedy.view(-1, *[1] * (greedy.dim() - 1)), greedy, sampled)

        greedy_action, greedy_state = self.actor.act(observation, state, None)
        action, state = self.actor.act(observation, state, noise)
        action = choose(greedy_action, action)
        # The state of exploration runs on in a greedy episode too, since the envs may share its rhythm.
        own = self.algorithm.training_state
        state = {name: part if name in own else choose(greedy_state[name], part) for name, part in state.items()}
        return action, self.actor.env_action(action), state

    def _take_step(self, noise: Tensor | None) -> tuple[Tensor, Step]:
        action, step = super()._take_step(noise)
        ended = _ends_episode(step.terminated, step.truncated, step.valid)
        if not self.is_on_host or ended.any():
            self.turns.add_(send(torch.as_tensor(ended), self.device)).remainder_(self.period)
        return action, step

    def collect(self, horizon: int) -> Rollout:
        first_turns = self.turns.numpy(force=True).copy()
        rollout = super().collect(horizon)
        outcomes = rollout.terminated, rollout.truncated, rollout.valid
        ended = _ends_episode(*(None if flags is None else _array(flags) for flags in outcomes))
        is_greedy = (first_turns + ended.cumsum(0) - ended) % self.period == 0
        costs = np.concatenate([self._costs(rollout), np.ones((1, *ended.shape))])
        self.tally.add(costs, _array(rollout.reward).mean(2, np.float64), ended, is_greedy)
        self._update_multipliers(ended.size * self.ranks.count)
        if self.algorithm.settings.learns_from_replay:
            return rollout
        return rollout._replace(
            greedy=send(torch.from_numpy(is_greedy), self.device)[..., None].expand_as(rollout.reward)
        )

    def _costs(self, rollout: Rollout) -> np.ndarray:
        """Return each step's costs [costs, steps, envs]. A team's is the mean over the agents that have one."""
        costs = np.array([_array(rollout.info[name]) for name in self.lagrangian.multipliers], np.float64)
        if rollout.valid is None and np.isfinite(costs).all():
            return costs.mean(3)
        is_played: Any = np.ones(costs.shape[1:3], bool) if rollout.valid is None else _array(rollout.valid).any(2)
        is_given = ~np.isnan(costs) & is_played[..., None]
        costs = np.where(is_given, costs, 0)
        for name, column, given in zip(self.lagrangian.multipliers, costs, is_given):
            if (is_played & ~given.any(2)).any() or not np.isfinite(column).all():
                raise self._missing_cost(name)
        return costs.sum(3) / is_given.sum(3).clip(min=1)

    def _missing_cost(self, name: str) -> Exception:
        problem = f"constraints.{name} needs a finite number in info[{name!r}] at every step, with 0 for no cost."
        names = self.envs.info_names()
        if name in names or self.algorithm.steps:
            return RunError(f"{problem} The env left it out, or gave NaN or infinity.")
        return InputError(f"{problem} The env's info has: {', '.join(names) or 'nothing'}.")

    def _update_multipliers(self, new_steps: int) -> None:
        """Update them if the controller's clock ticks during this rollout, which every rank decides alike."""
        steps = self.algorithm.steps
        ticks = (steps + new_steps) * TICKS // self.total_steps - steps * TICKS // self.total_steps
        if not self._plays_its_policy():
            self.tally.totals[:, :2] = 0
        if not ticks:
            return
        sums = self.tally.by_name(self.ranks.sum(torch.tensor(self.tally.totals)).numpy())
        episodes, length, _ = sums.pop(LENGTH).episodes.sum(0).tolist()
        delay = length / max(episodes, 1) * self.envs.num_envs * self.ranks.count * TICKS / self.total_steps
        if self.lagrangian.update(sums, steps / self.total_steps, ticks, delay):
            self.tally.totals[:] = 0

    def _plays_its_policy(self) -> bool:
        return not self.warming_up

    def take_log(self) -> dict[str, float]:
        return super().take_log() | self.lagrangian.report()

    def save(self) -> dict[str, Any]:
        costs = {"running": self.tally.running, "totals": self.tally.totals, "turns": self.turns.cpu()}
        return super().save() | {"costs": costs}

    def restore(self, saved: dict[str, Any], may_replay: bool, has_changed: bool = False) -> tuple[str | None, bool]:
        self.tally.running[:] = saved["costs"]["running"]
        self.tally.totals[:] = saved["costs"]["totals"]
        self.turns.copy_(saved["costs"]["turns"])
        return super().restore(saved, may_replay, has_changed)


class TaughtCostCollector(TaughtCollector, CostCollector):
    """Collects under constraints, beside a teacher."""

    def _plays_its_policy(self) -> bool:
        return not (self.teacher_plays and self.wants_teacher()) and super()._plays_its_policy()


def _ends_episode(terminated: Any, truncated: Any, valid: Any) -> Any:
    """Reduce flags [..., agents] to [...]. An idle step counts as terminated, but belongs to no episode."""
    ended = (terminated | truncated).all(-1)
    return ended if valid is None else ended & valid.any(-1)


def _array(tensor: Tensor) -> np.ndarray:
    return host_copy(tensor).numpy(force=True)
