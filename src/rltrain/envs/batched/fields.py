"""Converts between a simulator's batches and rltrain's observation fields and action rows, on its own device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.envs.batched.values import Faults, row_of, to_tensor, torch_type
from rltrain.errors import InputError
from rltrain.spaces.actions import GROWTH, MOST_EXPONENT, ActionPart, ActionSlot, ContinuousPart, DiscretePart
from rltrain.spaces.agents import Spaces, find_entry
from rltrain.spaces.nested import assemble, dotted, pick
from rltrain.spaces.observations import MASK_KEY, Keys, ObservationPart

Fields = dict[str, Tensor]


class BatchCodec:
    """`tensor_device` is None for a simulator that works in NumPy."""

    def __init__(
        self, spaces: Spaces, num_envs: int, tensor_device: torch.device | None, faults: Faults | None = None
    ) -> None:
        self.faults = faults or Faults()
        self.spaces = spaces
        self.num_envs = num_envs
        self.tensor_device = tensor_device
        self.device = tensor_device or torch.device("cpu")
        self.codec = spaces.actions[0]
        self.constants: dict[tuple[Any, str], Tensor] = {}

    def _constant(self, owner: Any, name: str, dtype: torch.dtype) -> Tensor:
        """Return an array attribute of a space or a part as a tensor, which is copied to the device only once."""
        key = id(owner), name
        if key not in self.constants:
            self.constants[key] = torch.tensor(np.asarray(getattr(owner, name))).to(self.device, dtype)
        return self.constants[key]

    def read(self, observation: Any, info: Mapping[str, Any], keys: Keys = None, copy: bool = True) -> Fields:
        """Return a `copy` of each field, as [envs, 1 agent, ...]. The parts that are not among `keys` are zeros."""
        spaces = self.spaces
        fields = {
            part.field: self._read_part(observation, part, copy) if part.is_among(keys) else self._zeros(part)
            for part in spaces.observations[0]
        }
        mask = find_entry(MASK_KEY, observation, info)
        if mask is not None and not spaces.masked and self.codec.discrete_parts():
            raise InputError(f"an {MASK_KEY} came that the first reset did not give. Give one there too.")
        for part, slot in self.codec.discrete_parts():
            if slot.mask_field in spaces.fields:
                fields[slot.mask_field] = self._read_mask(mask, part, slot)
        if spaces.extra_key and (extra := find_entry(spaces.extra_key, observation, info)) is not None:
            fields["extra"] = to_tensor(extra, self.device).reshape(self.num_envs, -1).to(torch.float32, copy=True)
        return {name: field[:, None] for name, field in fields.items()}

    def _zeros(self, part: ObservationPart) -> Tensor:
        return torch.zeros(self.num_envs, *part.shape, dtype=torch_type(part.dtype), device=self.device)

    def _read_part(self, observation: Any, part: ObservationPart, copy: bool) -> Tensor:
        space = part.space
        try:
            value = to_tensor(pick(observation, part.path), self.device)
        except (ValueError, KeyError, IndexError, TypeError):
            raise InputError(f"{part.name} does not fit its space, {space}. Got {observation!r:.200}") from None
        shape = (self.num_envs, *space.shape)
        if value.shape != shape:
            if value.squeeze().shape != tuple(length for length in shape if length != 1):
                raise InputError(
                    f"{part.name} has the shape {tuple(value.shape)}, but {self.num_envs} envs with its space "
                    f"give {shape}. Change num_envs, the space or the batch to match."
                )
            value = value.reshape(shape)
        dtype = torch_type(space.dtype)
        if value.dtype != dtype and not dtype.is_floating_point and (value.to(dtype) != value).any():
            raise InputError(f"{part.name} is {value.dtype}, but its space is {space.dtype}, which cannot hold it.")
        if part.is_spatial:
            value = value.permute(0, *(axis + 1 for axis in part.axes))
        elif part.kind == "categorical":
            value = (value - self._constant(space, "start", torch.int64)).reshape(self.num_envs, -1)
            is_outside = (value < 0) | (value >= self._constant(part, "categories", torch.int64))
            self.faults.check(is_outside, f"{part.name} is outside its space.")
        return value.reshape(self.num_envs, *part.shape).to(torch_type(part.dtype), copy=copy)

    def _read_mask(self, whole_mask: Any, part: DiscretePart, slot: ActionSlot) -> Tensor:
        """Return the allowed options, as [envs, choices, most options]."""
        usable = self._constant(slot, "usable", torch.bool).expand(self.num_envs, -1, -1)
        mask = None if whole_mask is None else pick(whole_mask, part.path)
        if mask is None:
            return usable
        pieces = mask if isinstance(mask, list | tuple) else [mask]
        flat = torch.cat([to_tensor(piece, self.device) != 0 for piece in pieces], dim=-1)
        if flat.shape != (self.num_envs, part.choices.sum()):
            raise InputError(
                f"{dotted(MASK_KEY, part.path)} has the shape {tuple(flat.shape)}, but {self.num_envs} envs with "
                f"{part.space} need {(self.num_envs, int(part.choices.sum()))}."
            )
        rows = [F.pad(row, (0, slot.shape[1] - row.shape[1])) for row in flat.split(part.choices.tolist(), dim=1)]
        allowed = torch.stack(rows, dim=1)
        return torch.where(allowed.any(-1, keepdim=True), allowed, usable)

    def check_finite(self, fields: Fields) -> None:
        for name, field in fields.items():
            if field.is_floating_point():
                self.faults.check(~field.isfinite(), f"the simulator's {name} is not finite.")

    def read_final(self, final: Any, info: Mapping[str, Any], done: Tensor, others: Fields) -> Fields:
        """Read the final observations of the envs that are `done`. `others` are the fields of the step itself.

        The result may share memory with the simulator.
        """
        final_info = info.get("final_info", info)
        entries = {key: final_info[key] for key in (MASK_KEY, self.spaces.extra_key) if key and key in final_info}
        if not (isinstance(final, np.ndarray) and final.dtype.hasobject):
            return self.read(final, entries, copy=False)
        # Gymnasium gives an object array, with one observation for each env.
        fields = self.spaces.blank(self.num_envs)
        for row in done.nonzero().flatten().tolist():
            self.spaces.write([final[row]], [row_of(entries, row)], fields, row)
        return {name: torch.from_numpy(fields[name]) for name in others}

    def action(self, rows: Tensor) -> Any:
        """Convert action rows [envs, size] to the form that the simulator takes."""
        codec = self.codec
        parts = (self.decode(rows[:, slot.columns], part) for part, slot in zip(codec.parts, codec.slots))
        return assemble(codec.space, parts if self.tensor_device else map(Tensor.numpy, parts))

    def decode(self, values: Tensor, part: ActionPart) -> Tensor:
        if not isinstance(part, ContinuousPart):
            values = values.long() + self._constant(part, "start", torch.int64)
        elif part.is_unit:
            values = values.clamp(-1, 1)
        else:
            precision = torch.float64 if values.is_cpu else torch.float32
            radius, centre, low, high = (
                self._constant(part, name, precision) for name in ("radius", "centre", "low", "high")
            )
            if part.has_one_sided:  # dimensions with one bound have an exponential scale
                side = self._constant(part, "side", precision)
                values = torch.where(side != 0, side * (GROWTH * side * values).clamp(max=MOST_EXPONENT).exp(), values)
            values = (values * radius + centre).clamp(low, high)
            values = values.round() if part.is_integer else values
        return values.to(torch_type(part.space.dtype)).reshape(self.num_envs, *(part.space.shape or ()))


def choose_rows(rows: Tensor, chosen: Fields, others: Fields) -> Fields:
    """Return `chosen` for the envs where `rows` is true, and `others` for the rest."""
    return {
        name: torch.where(rows.reshape(-1, *[1] * (field.dim() - 1)), chosen[name], field)
        for name, field in others.items()
    }
