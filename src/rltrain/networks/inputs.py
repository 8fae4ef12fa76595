"""Selects, encodes and normalises an observation's parts, for training, loaded policies and exports alike."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.maths.normalizers import Moments, MomentsWithRange, Reducer
from rltrain.maths.trees import Tensors
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Keys, ObservationPart
from rltrain.spaces.sets import PaddedPart


class _FlatPart:
    """Encodes a part that is not an image or a grid: categories become one-hot, and bytes are scaled to [0, 1]."""

    def __init__(self, part: ObservationPart) -> None:
        self.part = part
        self.width = flatdim(part.space)
        if part.kind == "categorical":
            # These give, for each output column, the entry that it reads and the category that it stands for.
            self.entry = torch.tensor(np.repeat(np.arange(len(part.categories)), part.categories))
            self.category = torch.tensor(np.concatenate([np.arange(count, dtype="f") for count in part.categories]))

    def __call__(self, values: Tensor) -> Tensor:
        """Encode [..., size] as [..., width]."""
        if self.part.kind == "categorical":
            return (values.index_select(-1, self.entry) == self.category).float()
        return values if self.part.full_scale == 1 else values / self.part.full_scale


class Rows(NamedTuple):
    """The entities of a set, or the edges of a graph."""

    features: Tensor  # [..., agents, rows, width]
    present: Tensor  # [..., agents, rows], which is false for padding
    links: Tensor | None = None  # each edge's source and target: [..., agents, rows, 2]


class _Table:
    """Reads the stored rows of a set, or of a graph's edges. It works for any number of rows."""

    def __init__(self, part: ObservationPart, presence: ObservationPart | None = None, is_picked: bool = False) -> None:
        self.part = part
        self.presence = presence
        self.is_picked = is_picked
        self.columns = [_FlatPart(column) for column in part.columns] if isinstance(part, PaddedPart) else []
        links = 2 if part.kind == "edges" else 0
        self.width = sum(column.width for column in self.columns) - links if self.columns else part.space.shape[1]

    def __call__(self, observation: Tensors) -> Rows:
        if not isinstance(self.part, PaddedPart):
            return self._read_array(observation)
        table = observation[self.part.field].unflatten(-1, (-1, self.part.width))
        flag, *stored = table.split([1, *(column.part.shape[0] for column in self.columns)], dim=-1)
        features = torch.cat([column(values) for column, values in zip(self.columns, stored)], dim=-1)
        if self.part.kind == "edges":
            return Rows(features[..., 2:], flag[..., 0] != 0, features[..., :2])
        return Rows(features, flag[..., 0] != 0)

    def _read_array(self, observation: Tensors) -> Rows:
        """Without a part that says which rows are real, padding is a row of zeros that no allowed action picks."""
        features = observation[self.part.field].unflatten(-1, (-1, self.width))
        if self.presence:
            return Rows(features, observation[self.presence.field] != 0)
        present = features.abs().sum(-1) != 0
        if self.is_picked and "mask" in observation:
            present = present | observation["mask"][..., 0, : features.shape[-2]]
        return Rows(features, present)


class Vector:
    """Joins the selected parts, other than images, grids and sets, into [..., agents, size]. Short rows are padded."""

    def __init__(self, spaces: Spaces, keys: Keys = None) -> None:
        self.by_agent: list[list[_FlatPart]] = []
        columns = []
        for parts in spaces.observations:
            flat = [_FlatPart(part) for part in parts if part.joins_vector]
            self.by_agent.append([encoder for encoder in flat if encoder.part.is_among(keys)])
            picked = np.array([encoder.part.is_among(keys) for encoder in flat], bool)
            columns.append(np.flatnonzero(np.repeat(picked, np.array([encoder.width for encoder in flat], int))))
        self.size = max(map(len, columns))
        # This is [agents, size], and gives each column's position in the vector of all the parts.
        self.columns = None
        if keys is not None:
            self.columns = torch.tensor(np.array([np.pad(row, (0, self.size - len(row))) for row in columns]))
        self.agents_are_alike = len({_encoding(flat) for flat in self.by_agent}) == 1

    def __call__(self, observation: Tensors) -> Tensor:
        if self.agents_are_alike:
            pieces = [encoder(observation[encoder.part.field]) for encoder in self.by_agent[0]]
            return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
        return torch.stack([self._of_agent(observation, agent) for agent in range(len(self.by_agent))], dim=-2)

    def _of_agent(self, observation: Tensors, agent: int) -> Tensor:
        pieces = [
            encoder(observation[encoder.part.field][..., agent, : encoder.part.shape[0]])
            for encoder in self.by_agent[agent]
        ]
        if not pieces:
            field = next(encoder.part.field for flat in self.by_agent for encoder in flat)
            pieces = [observation[field][..., agent, :0]]
        joined = torch.cat(pieces, dim=-1)
        return F.pad(joined, (0, self.size - joined.shape[-1]))


def _encoding(flat: list[_FlatPart]) -> tuple[Any, ...]:
    """Return a key that is equal for agents that can be encoded together. The last part may differ, as it is padded."""
    steps = []
    for encoder in flat:
        part = encoder.part
        size = None if encoder is flat[-1] else encoder.width
        steps.append((part.field, tuple(part.categories) if part.kind == "categorical" else size, part.full_scale))
    return tuple(steps)


class ObservationNormalizer(nn.Module):
    """Standardises the vector of all the parts, each grid, "state" and "extra". With no `clip` it does nothing.

    Every value seen in training stays within ± `clip`, and an input that has never varied always gives 0. All networks
    share one normaliser, target networks too, so rollouts and replay hold raw observations.

    The rows of a set share their statistics, which leave out its padding. So the order of the rows does not matter.
    Beside a set, the vector is clipped to the range that training has seen. It often holds counts and totals, which
    a larger set would take far beyond the inputs that the network has learned from.
    """

    def __init__(self, spaces: Spaces, clip: float | None = None) -> None:
        super().__init__()
        self.clip = clip
        self.vector = Vector(spaces)
        sizes = {"vector": self.vector.size, "state": spaces.state_size, "extra": spaces.extra_size}
        self.grids = {part.field: f"grid{number}" for number, part in enumerate(spaces.images) if part.kind == "grid"}
        sizes |= {name: math.prod(spaces.fields[field].shape) for field, name in self.grids.items()}
        self.tables: dict[str, _Table] = {}
        for number, entities in enumerate(spaces.sets):
            self.tables[f"set{number}"] = _Table(entities.part, entities.presence, entities is spaces.picked)
            if entities.edges:
                self.tables[f"set{number}_edges"] = _Table(entities.edges)
        sizes |= {name: table.width for name, table in self.tables.items()}
        self.by_name = {name: Moments(size, clip) for name, size in sizes.items() if clip and size}
        if clip and spaces.sets and self.vector.size:
            self.by_name["vector"] = MomentsWithRange(self.vector.size, clip)
        self.moments = nn.ModuleDict(self.by_name)
        # Where the networks also learn from transformed copies of observations, this gives them, to be counted too.
        self.copies_of: Callable[[Tensors], list[Tensors]] | None = None

    def forward(self, values: Tensor, name: str, columns: Tensor | None = None) -> Tensor:
        """Normalise `values` [..., agents, size], which are the whole input `name`, or these `columns` of it."""
        if self.clip is None:
            return values
        moments = self.by_name[name]
        if isinstance(moments, MomentsWithRange):
            low, high = (end if columns is None else end[columns] for end in (moments.low, moments.high))
            values = torch.where(values < low, low, torch.where(values > high, high, values))  # clamp may not export
        mean = moments.mean
        inverse_std = moments.inverse_std()
        if columns is not None:
            mean = mean[columns]
            inverse_std = inverse_std[columns]
        return ((values - mean) * inverse_std).clamp(-self.clip, self.clip)

    def update(self, observation: Tensors, valid: Tensor | None, ranks: Reducer) -> None:
        if not self.by_name:
            return
        if self.copies_of:
            batches = [observation, *self.copies_of(observation)]
            observation = {name: torch.cat([batch[name] for batch in batches]) for name in observation}
            valid = None if valid is None else torch.cat([valid] * len(batches))
        named = observation | {name: observation[field].float() for field, name in self.grids.items()}
        for name, moments in self.by_name.items():
            if name in self.tables:
                features, present, _ = self.tables[name](observation)
                features = torch.where(present[..., None], features, 0)
                moments.update(features, present if valid is None else present & valid[..., None], ranks)
                continue
            values = self.vector(observation) if name == "vector" else named[name]
            moments.update(values, valid, ranks)

    def reset(self) -> None:
        for statistic in self.buffers():
            statistic.zero_()

    def is_empty(self) -> bool:
        return not any(moments.count for moments in self.by_name.values())

    def __deepcopy__(self, memo: Any) -> "ObservationNormalizer":
        return self


class Inputs:
    """Provides one encoder's inputs: "vector", and "image0", "image1" and so on for its images and grids.

    Its sets of entities are "set0" and so on, and a graph's edges are "set0_edges".
    """

    def __init__(self, spaces: Spaces, normalizer: ObservationNormalizer, keys: Keys = None) -> None:
        self.spaces = spaces
        self.normalizer = normalizer
        self.joined = Vector(spaces, keys)
        images = [part for part in spaces.images if part.is_among(keys)]
        self.images = {f"image{number}": part for number, part in enumerate(images)}
        self.shapes: dict[str, tuple[int, ...]] = {"vector": (self.joined.size,)} if self.joined.size else {}
        self.shapes |= {name: part.shape for name, part in self.images.items()}
        self.sets = {f"set{number}": each for number, each in enumerate(spaces.sets) if each.part.is_among(keys)}
        self.picked = next((name for name, each in self.sets.items() if each is spaces.picked), None)

    def width(self, name: str) -> int:
        """Return the number of features in each row of a set or of its edges."""
        return self.normalizer.tables[name].width

    def rows(self, observation: Tensors, name: str) -> Rows:
        """Return the normalised rows of a set or of its edges. Padding is zeros."""
        rows = self.normalizer.tables[name](observation)
        if not self.width(name):
            return rows
        features = self.normalizer.forward(rows.features, name)
        return rows._replace(features=torch.where(rows.present[..., None], features, 0))

    def vector(self, observation: Tensors) -> Tensor:
        """Return the normalised vector, [..., agents, size]."""
        return self.normalizer.forward(self.joined(observation), "vector", self.joined.columns)

    def image(self, observation: Tensors, name: str) -> tuple[Tensor, float]:
        """Return an image [..., agents, channels, height, width], and the factor that scales it to [0, 1].

        The factor is separate because a convolution can scale its weights instead, which saves a pass over the pixels.
        """
        part = self.images[name]
        values = observation[part.field]
        if part.kind == "grid":
            flat = self.normalizer.forward(values.flatten(-3), self.normalizer.grids[part.field])
            values = flat.reshape(values.shape)
        return values, 1 / part.full_scale
