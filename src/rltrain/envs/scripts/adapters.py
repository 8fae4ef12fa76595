"""Runs a scripted policy beside a single env, in whichever process holds that env."""

from copy import deepcopy
from typing import Any

import numpy as np

from rltrain.envs.adapters.base import Adapter, AdapterStep, AdapterWrapper, Options
from rltrain.envs.restore.global_streams import GlobalStreams
from rltrain.envs.scripts.answers import checked_action
from rltrain.envs.scripts.script import Controller, Script
from rltrain.errors import InputError
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import find_entry
from rltrain.spaces.observations import MASK_KEY


class Scripted(AdapterWrapper):
    """Shows the policy each observation as the env gave it. If it `drives`, the env takes its answer."""

    def __init__(self, inner: Adapter, script: Script, drives: bool = True) -> None:
        super().__init__(inner)
        self.drives = drives
        self.controller = Controller(script)
        # The policy's draws from the global generators must not change what the env draws from them.
        self.streams = GlobalStreams(0)

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        self.observations, self.infos = self.inner.reset(seed, options)
        self.is_acting = [observation is not None for observation in self.observations]
        if seed is not None:
            self.streams.reseed(derive_seed(seed, "policy"))
        self.streams.call(Controller.reset, self.controller)
        return self.observations, self.infos

    def step(self, actions: list[Any]) -> AdapterStep:
        step = self.inner.step(self._ask(actions) if self.drives else actions)
        agents = zip(self.spaces.agents, step.terminated, step.truncated)
        self.is_acting = [not (ended or timed_out) or self.acts_next(agent) for agent, ended, timed_out in agents]
        # An agent that has left keeps its last observation, since a tuple or an array needs an entry for it.
        self.observations = [old if new is None else new for old, new in zip(self.observations, step.observations)]
        self.infos = step.infos
        return step

    def advise(self) -> np.ndarray:
        """Return the policy's action as an algorithm would give it, [agents, size]."""
        spaces = self.spaces
        rows: np.ndarray = np.zeros((spaces.num_agents, spaces.action_size), spaces.action_field.dtype)
        for action, codec, row in zip(self._ask([None] * spaces.num_agents), spaces.actions, rows):
            if action is not None:
                codec.encode(action, row)
        return rows

    def _ask(self, fillers: list[Any]) -> list[Any]:
        """Return the policy's action for each agent. An absent agent gets its entry in `fillers`."""
        spaces = self.spaces
        name = self.controller.name
        # A lost life ends an episode only for the learner, so a single agent always acts.
        is_acting = [True] if spaces.layout == "single" else self.is_acting
        masks = [deepcopy(find_entry(MASK_KEY, *seen)) for seen in zip(self.observations, self.infos)]
        answer = self.streams.call(self._act, is_acting)
        try:
            actions = spaces.split(answer)
        except (AttributeError, IndexError, KeyError, TypeError, InputError):
            layout = "a dict by agent" if spaces.layout == "named" else f"one action for each of {len(masks)} agents"
            raise InputError(f"the policy {name} returned {answer!r:.100}. The env takes {layout}.") from None
        return [
            checked_action(name, action, codec, mask) if acts else filler
            for action, codec, mask, acts, filler in zip(actions, spaces.actions, masks, is_acting, fillers)
        ]

    def _act(self, is_acting: list[bool]) -> Any:
        spaces = self.spaces
        observations = deepcopy(self.observations)  # the policy may change them, and they may be the env's own state
        if spaces.layout == "named":
            present = [
                [part if acts else None for part, acts in zip(parts, is_acting)] for parts in (observations, self.infos)
            ]
            return self.controller.act(*map(spaces.join, present))
        info = self.infos[0]
        if spaces.layout != "single" and MASK_KEY in info:
            info = info | {MASK_KEY: [agent_info[MASK_KEY] for agent_info in self.infos]}
        return self.controller.act(spaces.join(observations), info)
