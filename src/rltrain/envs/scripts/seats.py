"""Runs scripted players beside a game, in whichever process holds it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from rltrain.envs.adapters.base import Adapter, AdapterStep, AdapterWrapper, Options
from rltrain.envs.restore.global_streams import GlobalStreams
from rltrain.envs.scripts.answers import checked_action
from rltrain.envs.scripts.script import Controller, Script
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import find_entry
from rltrain.spaces.observations import MASK_KEY

# For each seat, this is the index of the script that plays it, or None if its moves come from the trainer.
SeatScripts = Sequence[int | None]


class ScriptedSeats(AdapterWrapper):
    """A script has a controller of its own for each seat, which sees only what that seat sees on its turns."""

    def __init__(self, inner: Adapter, scripts: Sequence[Script]) -> None:
        super().__init__(inner)
        self.scripts = scripts
        self.controllers: dict[tuple[int, int], Controller] = {}
        self.seated: dict[int, Controller] = {}
        # The scripts' draws from the global generators must not change what the game draws from them.
        self.streams = GlobalStreams(0)

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        self.observations, self.infos = self.inner.reset(seed, options)
        self.is_acting = [observation is not None for observation in self.observations]
        self.seated = {}
        if seed is not None:
            self.streams = GlobalStreams(derive_seed(seed, "policy"), named=self.streams.in_use)
        return self.observations, self.infos

    def seat(self, scripts: SeatScripts) -> None:
        """Seat the scripts for the game that has just begun."""
        for seat, script in enumerate(scripts):
            if script is None:
                continue
            if (seat, script) not in self.controllers:
                # A resume builds it at another time, so it must leave the game's own streams alone.
                self.controllers[seat, script] = GlobalStreams(seat).call(Controller, self.scripts[script])
            self.seated[seat] = self.controllers[seat, script]
            self.streams.call(Controller.reset, self.seated[seat])

    def step(self, actions: list[Any]) -> AdapterStep:
        for seat in filter(self.is_acting.__getitem__, self.seated):
            actions[seat] = self.streams.call(self._move, seat)
        step = self.inner.step(actions)
        self.observations, self.infos = step.observations, step.infos
        self.is_acting = [
            seen is not None and (not (ended or timed_out) or self.acts_next(agent))
            for agent, seen, ended, timed_out in zip(self.spaces.agents, step.observations, *step[2:4])
        ]
        return step

    def _move(self, seat: int) -> Any:
        controller = self.seated[seat]
        observation, info = self.observations[seat], self.infos[seat]
        answer = controller.act(deepcopy(observation), deepcopy(info) if controller.reads_info else info)
        mask = find_entry(MASK_KEY, observation, info)
        return checked_action(controller.name, answer, self.spaces.actions[seat], mask)
