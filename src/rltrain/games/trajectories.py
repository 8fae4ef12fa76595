"""Turns the learner's moves into transitions, and packs those into rollouts that look like a single agent's.

A seat's transition runs from its move to its own next turn, or to the end of its game. Its reward is all that the seat
got in between. So an algorithm needs to know nothing of turns, seats or opponents.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from rltrain.algorithms.base import Algorithm
from rltrain.data.rollout import Rollout
from rltrain.envs.vector import Step
from rltrain.games.seating import Moves, by_row
from rltrain.maths.trees import take, zero_where
from rltrain.networks.recurrent import RESTART
from rltrain.runtime.transfers import all_to_device
from rltrain.spaces.observations import Arrays

# Replay waits for a seat's whole game, but for no more than this many of its moves.
LONGEST_TRAJECTORY = 1000


@dataclass(slots=True)
class Transition:
    """Arrays are [1 agent, ...]. A tuple holds one for each field, or for each part of the hidden state."""

    observation: tuple[np.ndarray, ...]
    state: tuple[np.ndarray, ...]
    action: np.ndarray
    next_observation: tuple[np.ndarray, ...]  # until the seat's next turn, and after a termination, a placeholder
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


Trajectory = list[Transition]


class Trajectories(ABC):
    def __init__(self, algorithm: Algorithm, num_envs: int) -> None:
        self.algorithm = algorithm
        self.num_envs = num_envs
        self.fields = list(algorithm.spaces.fields)
        self.state_names = list(algorithm.initial_state(1))
        # In each seat's game in progress, the last transition is still open.
        self.in_progress: list[Trajectory] = [[] for _ in range(num_envs * len(algorithm.spaces.seats))]
        self.queues: list[Trajectory] = []  # the transitions that await a rollout

    def clear(self) -> None:
        for transitions in (*self.in_progress, *self.queues):
            transitions.clear()

    def add_moves(self, moves: Moves) -> None:
        observations = zip(*(moves.observation[name] for name in self.fields))
        states = _rows([moves.state[name].numpy(force=True) for name in self.state_names], len(moves.rows))
        actions = moves.action.numpy(force=True)
        for row, observation, state, action in zip(moves.rows.tolist(), observations, states, actions):
            if trajectory := self.in_progress[row]:
                trajectory[-1].next_observation = observation
            trajectory.append(Transition(observation, state, action, observation))
            if len(trajectory) > LONGEST_TRAJECTORY:
                self._cut(trajectory)

    def add_outcomes(self, step: Step) -> None:
        """Credit rewards to each seat's latest move, and close the games that have ended. A seat may have no move."""
        rewards = step.reward.ravel()
        for row in rewards.nonzero()[0].tolist():
            if trajectory := self.in_progress[row]:
                trajectory[-1].reward += float(rewards[row])
        for row in (step.terminated | step.truncated).ravel().nonzero()[0].tolist():
            if not (trajectory := self.in_progress[row]):
                continue
            if step.terminated.flat[row]:
                trajectory[-1].terminated = True
            else:
                fields = by_row(step.next_observation)
                trajectory[-1].next_observation = tuple(fields[name][row] for name in self.fields)
                trajectory[-1].truncated = True
            self._queue(trajectory)
            self.in_progress[row] = []

    def _cut(self, trajectory: Trajectory) -> None:
        """Queue the closed transitions of a game in progress. The last of them bootstraps, as at a time limit."""
        if len(trajectory) > 1:
            trajectory[-2].truncated = True
            self._queue(trajectory[:-1])
            del trajectory[:-1]

    @abstractmethod
    def _queue(self, trajectory: Trajectory) -> None: ...

    @abstractmethod
    def can_fill(self, horizon: int) -> bool: ...

    @abstractmethod
    def _take(self, horizon: int) -> Trajectory:
        """Remove and return the transitions of a rollout: `horizon` for its first column, then for the next."""

    def take_rollout(self, horizon: int) -> Rollout:
        groups = self._columns(self._take(horizon))
        for columns in groups:
            for name, column in columns.items():
                columns[name] = column.reshape(self.num_envs, horizon, *column.shape[1:]).swapaxes(0, 1).copy()
        needs_bootstrap: Any = groups[-1]["truncated"].any(2)
        needs_bootstrap[-1] = True
        groups[-1]["steps"], groups[-1]["envs"] = np.nonzero(needs_bootstrap)
        observation, next_observation, states, outcomes = all_to_device(groups, self.algorithm.context.device)
        if self.algorithm.context.networks.settings.memory and not self.algorithm.settings.learns_from_replay:
            continues = ~(outcomes["terminated"] | outcomes["truncated"]).roll(1, 0)
            observation |= {RESTART + name: state for name, state in zero_where(continues, states).items()}
        return Rollout(
            observation=observation,
            next_observation=next_observation,
            **{name: outcomes[name] for name in ("action", "reward", "terminated", "truncated")},
            info={},
            state=take(states, 0),
            states=tuple(take(states, step) for step in range(horizon)),
            bootstrap_indices=(outcomes["steps"], outcomes["envs"]),
        )

    def _columns(self, transitions: Trajectory) -> list[Arrays]:
        """Return the observations, the next ones, the hidden states and the rest, as [transitions, 1 agent, ...]."""

        def stacked(names: list[str], rows: Iterable[tuple[np.ndarray, ...]]) -> Arrays:
            return {name: np.array(column) for name, column in zip(names, zip(*rows))}

        return [
            stacked(self.fields, (each.observation for each in transitions)),
            stacked(self.fields, (each.next_observation for each in transitions)),
            stacked(self.state_names, (each.state for each in transitions)),
            {
                "action": np.array([each.action for each in transitions]),
                "reward": np.array([each.reward for each in transitions], np.float32)[:, None],
                "terminated": np.array([each.terminated for each in transitions], bool)[:, None],
                "truncated": np.array([each.truncated for each in transitions], bool)[:, None],
            },
        ]

    def save(self) -> dict[str, Any]:
        lists = [*self.in_progress, *self.queues]
        transitions = list(chain(*lists))
        # An open transition's reward is still being summed, so it keeps its full precision.
        rewards = np.array([each.reward for each in transitions], np.float64)
        return {"lengths": list(map(len, lists)), "columns": self._columns(transitions), "rewards": rewards}

    def load(self, saved: dict[str, Any]) -> None:
        self.clear()
        if not (count := sum(saved["lengths"])):
            return
        observations, next_observations, states, outcomes = saved["columns"]
        zeros = {
            name: torch.zeros_like(each).numpy(force=True) for name, each in self.algorithm.initial_state(count).items()
        }
        transitions = map(
            Transition,
            zip(*(observations[name] for name in self.fields)),
            _rows([states.get(name, zeros[name]) for name in self.state_names], count),
            outcomes["action"],
            zip(*(next_observations[name] for name in self.fields)),
            saved["rewards"].tolist(),
            outcomes["terminated"].ravel().tolist(),
            outcomes["truncated"].ravel().tolist(),
        )
        for trajectory, length in zip((*self.in_progress, *self.queues), saved["lengths"]):
            trajectory += islice(transitions, length)


def _rows(columns: list[np.ndarray], count: int) -> Iterable[tuple[np.ndarray, ...]]:
    return zip(*columns) if columns else [()] * count


class FreshTrajectories(Trajectories):
    """Gives an on-policy algorithm each transition as soon as it has closed, by cutting the games in progress."""

    def __init__(self, algorithm: Algorithm, num_envs: int) -> None:
        super().__init__(algorithm, num_envs)
        self.queues = [[]]

    def _queue(self, trajectory: Trajectory) -> None:
        self.queues[0] += trajectory

    def can_fill(self, horizon: int) -> bool:
        closed = sum(map(len, self.in_progress)) - sum(map(bool, self.in_progress))
        return len(self.queues[0]) + closed >= horizon * self.num_envs

    def _take(self, horizon: int) -> Trajectory:
        for trajectory in self.in_progress:
            self._cut(trajectory)
        count = horizon * self.num_envs
        transitions, self.queues[0] = self.queues[0][:count], self.queues[0][count:]
        for last in transitions[horizon - 1 :: horizon]:  # the next rollout has other games in each column
            last.truncated = not last.terminated
        return transitions


class WholeTrajectories(Trajectories):
    """Keeps each seat's game whole and in one column, across rollouts, for n-step returns and replayed sequences."""

    def __init__(self, algorithm: Algorithm, num_envs: int) -> None:
        super().__init__(algorithm, num_envs)
        self.queues = [[] for _ in range(num_envs)]

    def _queue(self, trajectory: Trajectory) -> None:
        min(self.queues, key=len).extend(trajectory)

    def can_fill(self, horizon: int) -> bool:
        return min(map(len, self.queues)) >= horizon

    def _take(self, horizon: int) -> Trajectory:
        transitions = [transition for queue in self.queues for transition in queue[:horizon]]
        for queue in self.queues:
            del queue[:horizon]
        return transitions
