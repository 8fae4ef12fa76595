"""Knows who sits in each seat of a batch of games, and asks each player for all its moves at once.

A seat has the row `env × seats + seat`, in every flat array here.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rltrain.envs.vector import Step, VectorEnv
from rltrain.games.players import Player
from rltrain.maths.trees import Tensors, take, tree_map
from rltrain.runtime.randomness import Random
from rltrain.runtime.transfers import to_device
from rltrain.spaces.observations import Arrays


class Moves(NamedTuple):
    """One player's moves of one step. Values are [moves, 1 agent, ...]."""

    rows: np.ndarray
    observation: Arrays
    action: Tensor
    state: Tensors  # the hidden state before each move


def by_row(observation: Arrays) -> Arrays:
    """Reshape the envs' observation [envs, seats, ...] to a player's, [rows, 1 agent, ...]."""
    return {name: field.reshape(-1, 1, *field.shape[2:]) for name, field in observation.items() if name != "alive"}


class Seating:
    def __init__(self, envs: VectorEnv, players: Sequence[Player], random: Random) -> None:
        self.envs = envs
        self.players = players
        self.random = random
        self.has_scripts = any(player.script is not None for player in players)
        self.lineups = np.zeros((envs.num_envs, envs.spaces.num_agents), np.int64)  # indices into `players`
        self.clear_states()

    def clear_states(self) -> None:
        self.states = [player.initial_state(self.lineups.size) for player in self.players]

    def seat(self, lineups: Mapping[int, Sequence[int]]) -> None:
        """Seat players in the envs whose games have just begun."""
        for env, lineup in lineups.items():
            self.lineups[env] = lineup
        if self.has_scripts and lineups:
            self.envs.seat_scripts({env: [self.players[each].script for each in lineups[env]] for env in lineups})

    def choose(self, observation: Arrays) -> tuple[np.ndarray, Moves | None]:
        """Return the envs' actions [envs, seats, size], and the moves of the first player if it has any."""
        shape, dtype = self.envs.spaces.action_field
        actions: np.ndarray = np.zeros((self.lineups.size, 1, *shape), dtype)
        fields = by_row(observation)
        acting = observation["alive"].ravel().nonzero()[0]
        owners = self.lineups.ravel()[acting]
        first_moves = None
        for owner in sorted(set(owners.tolist())):
            if (player := self.players[owner]).script is not None:
                continue
            rows = acting[owners == owner]
            seen = {name: field[rows] for name, field in fields.items()}
            state = take(self.states[owner], rows)
            action, env_action, next_state = player.act(to_device(seen, self.random.device), state, self.random)
            for name, values in next_state.items():
                self.states[owner][name][rows] = values
            actions[rows] = env_action.numpy(force=True)
            if owner == 0:
                first_moves = Moves(rows, seen, action, state)
        return actions.reshape(*self.lineups.shape, *shape), first_moves

    def follow(self, step: Step) -> None:
        """Zero the hidden state of each seat whose game has ended."""
        if any(self.states) and len(rows := np.flatnonzero(step.terminated | step.truncated)):
            for state in self.states:
                for values in state.values():
                    values[rows] = 0

    def save(self) -> dict[str, Any]:
        return {"lineups": self.lineups.copy(), "states": [tree_map(torch.clone, state) for state in self.states]}

    def load(self, saved: dict[str, Any]) -> None:
        """Restore the seats. The envs' own history restores their scripts."""
        self.lineups = saved["lineups"]
        for state, saved_state in zip(self.states, saved["states"]):
            for name in state.keys() & saved_state.keys():  # changed settings may carry other acting state
                state[name].copy_(saved_state[name])
