"""The exported file's inputs for a Sequence or a Graph: an array for each column, padded, and a mask of real rows."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rltrain.envs.batched.values import torch_type
from rltrain.maths.trees import Tensors
from rltrain.spaces.nested import dotted
from rltrain.spaces.observations import Arrays
from rltrain.spaces.sets import PRESENCE_SUFFIX, EdgePart, PaddedPart


def input_names(part: PaddedPart) -> list[str]:
    """Return the mask's name, and then each column's. They are the names that a user's encoder gets."""
    name = dotted("observation", part.path)
    if not isinstance(part, EdgePart):
        return [name + PRESENCE_SUFFIX, *(dotted(name, column.path) for column in part.columns)]
    features = [dotted(f"{name}_edges", column.path[1:]) for column in part.columns[1:]]
    return [f"{name}_edge_mask", f"{name}_edge_links", *features]


def examples(part: PaddedPart, batch: int) -> Tensors:
    columns = [
        torch.zeros(batch, part.rows, *column.space.shape, dtype=torch_type(column.space.dtype))
        for column in part.columns
    ]
    return dict(zip(input_names(part), [torch.zeros(batch, part.rows, dtype=torch.int8), *columns]))


def as_field(part: PaddedPart, inputs: Tensors, prefix: str) -> Tensor:
    """Return the part as `PaddedPart.write` stores it, [batch, size]."""
    mask, *arrays = (inputs[prefix + name] for name in input_names(part))
    present = mask[..., None].float() != 0
    columns = [present.float()]
    for array, column in zip(arrays, part.columns):
        start = np.ravel(column.space.start).tolist() if column.kind == "categorical" else [0]
        columns.append(array.float().reshape(array.shape[0], part.rows, -1) - torch.tensor(start))
    return torch.where(present, torch.cat(columns, dim=-1), 0).flatten(1)


def feeds(part: PaddedPart, observation: Any) -> Arrays:
    """Return the inputs, without a batch axis, for one agent's raw observation."""
    arrays = [array.astype(column.space.dtype) for array, column in zip(part.arrays(observation), part.columns)]
    count = len(arrays[0])
    padded = [np.pad(array, [(0, part.rows - count)] + [(0, 0)] * (array.ndim - 1)) for array in arrays]
    return dict(zip(input_names(part), [(np.arange(part.rows) < count).astype(np.int8), *padded]))


def draw(space: spaces.Sequence | spaces.Graph, rows: int, edges: int, generator: np.random.Generator) -> Any:
    """Draw a value of a seeded space, with at most these numbers of entities and edges."""
    count = int(generator.integers(1, rows + 1))
    if isinstance(space, spaces.Sequence):
        return space.sample((count, None))
    links = generator.integers(count, size=(generator.integers(1, edges + 1) if edges else 0, 2))
    features = None
    if space.edge_space is not None and edges:
        features = spaces.Sequence(space.edge_space, seed=generator, stack=True).sample((len(links), None))
    nodes = spaces.Sequence(space.node_space, seed=generator, stack=True).sample((count, None))
    return spaces.GraphInstance(nodes, features, links)
