"""Asks a scripted policy for the actions of a simulator's whole batch."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.envs.batched.fields import BatchCodec, Fields
from rltrain.envs.batched.values import map_values, row_of, to_tensor
from rltrain.envs.restore.global_streams import GlobalStreams
from rltrain.envs.restore.lasting_state import check_plain
from rltrain.envs.scripts.answers import checked_parts, forbidden
from rltrain.envs.scripts.script import Controller, Script
from rltrain.seeding import derive_seed
from rltrain.spaces.actions import ContinuousPart
from rltrain.state.walk import has_state_dict


class BatchScript:
    """A policy with `act_batch` gets the batch as it is. Any other is built for each env, and gets its row in NumPy."""

    def __init__(self, script: Script, codec: BatchCodec) -> None:
        self.codec = codec
        self.controllers = [first := Controller(script)]
        self.name = first.name
        if not first.act_batch:
            self.controllers += [Controller(script) for _ in range(codec.num_envs - 1)]
        # The policy's draws from the global generators must not change what the simulator draws from them.
        self.streams = GlobalStreams(0)
        self.seed = 0

    def restart(self, seed: int) -> None:
        self.seed = derive_seed(seed, "policy")
        self.streams.reseed(self.seed)
        for controller in self.controllers:
            self.streams.call(Controller.reset, controller)

    def begin_episodes(self, begins: Tensor) -> None:
        """Reset the policy in the envs whose next observation is the first of an episode."""
        if begins.any():
            self.streams.call(self._reset, begins)

    def _reset(self, begins: Tensor) -> None:
        if self.controllers[0].act_batch:
            self.controllers[0].reset(begins if self.codec.tensor_device else begins.numpy())
            return
        for row in begins.nonzero().flatten().tolist():
            self.controllers[row].reset()

    def act(self, observation: Any, info: Mapping[str, Any], fields: Fields) -> Tensor:
        """Return the actions [envs, size] on an algorithm's scale, with enough digits to decode to the same values."""
        codec = self.codec.codec
        self.seed += 1  # with a seed for each step, a checkpoint needs no generator's state
        self.streams.reseed(self.seed)
        parts = self.streams.call(lambda _: self._answer(observation, info), None)
        rows = [
            part.encode_flat(values) if isinstance(part, ContinuousPart) else values - part.start
            for part, values in zip(codec.parts, parts)
        ]
        for values, row, slot in zip(parts, rows, codec.slots):
            if not slot.continuous and slot.mask_field in fields:
                allowed = fields[slot.mask_field][:, 0].numpy(force=True)
                is_allowed = np.take_along_axis(allowed, row[..., None], -1).all((1, 2))
                if not is_allowed.all():
                    raise forbidden(self.name, values[is_allowed.argmin()].tolist())
        return to_tensor(np.concatenate(rows, axis=1), self.codec.device)

    def save(self) -> dict[str, Any]:
        policies = [controller.policy for controller in self.controllers]
        states = [policy.state_dict() for policy in policies if has_state_dict(policy)]
        check_plain(states, f"the state_dict of {self.name}")
        return {"seed": self.seed, "states": deepcopy(states)}

    def restore(self, saved: dict[str, Any]) -> str | None:
        """Return why the policy is not as it was saved, or None if it is."""
        self.restart(0)
        self.seed = saved["seed"]
        for controller, state in zip(self.controllers, saved["states"]):
            controller.policy.load_state_dict(state)
        is_lost = hasattr(self.controllers[0].policy, "reset") and not saved["states"]
        return f"the teacher {self.name} has reset, but no state_dict and load_state_dict" if is_lost else None

    def _answer(self, observation: Any, info: Mapping[str, Any]) -> list[np.ndarray]:
        codec = self.codec.codec
        # The policy may change the observation, which may be the simulator's own state.
        observation = map_values(lambda part: part.clone() if torch.is_tensor(part) else deepcopy(part), observation)
        if act_batch := self.controllers[0].act_batch:
            return checked_parts(self.name, act_batch(observation, info), codec, self.codec.num_envs)
        info = _by_env(info, self.codec.num_envs) if self.controllers[0].reads_info else {}
        by_env = [
            checked_parts(self.name, controller.act(row_of(observation, row), row_of(info, row)), codec, 1)
            for row, controller in enumerate(self.controllers)
        ]
        return [np.concatenate(part) for part in zip(*by_env)]


def _by_env(info: Mapping[str, Any], num_envs: int) -> dict[str, Any]:
    """Return the info with a row for each env in every entry. A value of the whole batch is repeated."""

    def with_rows(value: Any) -> Any:
        has_rows = isinstance(value, list) or getattr(value, "shape", ()) != ()
        return value if has_rows and len(value) == num_envs else [value] * num_envs

    return map_values(with_rows, info)
