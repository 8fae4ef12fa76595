"""The observation parts that hold a set of entities: a table's rows, a Sequence's elements or a Graph's nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.nested import SUPPORTED, SUPPORTED_IN_WORDS, Path, describe_space, is_within, leaves, pick
from rltrain.spaces.observations import Keys, ObservationPart, is_categorical

# The key `jobs_mask` says which rows of the table `jobs` are real.
PRESENCE_SUFFIX = "_mask"
MAX_ENTITIES = 4096
MAX_EDGES = 65_536
VARIABLE = (spaces.Sequence, spaces.Graph)


def presence_path(table: Path) -> Path | None:
    return (*table[:-1], table[-1] + PRESENCE_SUFFIX) if table and isinstance(table[-1], str) else None


@dataclass(frozen=True)
class PresencePart(ObservationPart):
    """Says which rows of a table are real. Whatever reads the table reads this too."""

    table: Path

    def is_among(self, keys: Keys) -> bool:
        return keys is None or any(is_within(self.table, key) for key in keys)


@dataclass(frozen=True)
class PaddedPart(ObservationPart):
    """A Sequence's elements or a Graph's nodes, stored as a flat table of `rows` rows.

    A real row holds a 1 and then the element's `columns`. The real rows come first, and the rest are zeros.
    """

    rows: int

    @property
    def element_space(self) -> Any:
        return self.space.node_space if isinstance(self.space, spaces.Graph) else self.space.feature_space

    @cached_property
    def columns(self) -> list[ObservationPart]:
        """The arrays of one element, each with its path within the element."""
        columns = []
        for path, leaf in leaves(self.element_space):
            if not isinstance(leaf, SUPPORTED):
                raise InputError(
                    f"the elements of {self.name} hold a {type(leaf).__name__}, which is not supported. "
                    f"Wrap the env so that they are {SUPPORTED_IN_WORDS}."
                )
            columns.append(ObservationPart(path, leaf, "categorical" if is_categorical(leaf) else "vector", ""))
        return columns

    @cached_property
    def width(self) -> int:
        return 1 + sum(column.shape[0] for column in self.columns)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self.rows * self.width,)

    def arrays(self, observation: Any) -> list[np.ndarray]:
        """Return each column's values in one agent's raw observation, as [elements, *the column's shape]."""
        try:
            arrays = self._arrays(pick(observation, self.path))
            count = len(arrays[0])
            if count and any(array.shape[1:] not in self._shapes(index) for index, array in enumerate(arrays)):
                raise ValueError
            return [array.reshape(count, *column.space.shape) for array, column in zip(arrays, self.columns)]
        except InputError:
            raise
        except (ValueError, KeyError, IndexError, TypeError, AttributeError):
            space = describe_space(self.space)
            raise InputError(f"{self.name} does not fit its space, {space}. Got {observation!r:.200}") from None

    def _shapes(self, column: int) -> tuple[tuple[int, ...], ...]:
        """Return the shapes that a column's values may have. A single number may come with an axis or without."""
        part = self.columns[column]
        return (part.space.shape, (), (1,)) if part.shape == (1,) else (part.space.shape,)

    def _arrays(self, value: Any) -> list[np.ndarray]:
        if isinstance(self.space, spaces.Graph):
            value = value.nodes
        elif not self.space.stack:
            return [np.array([pick(element, column.path) for element in value], float) for column in self.columns]
        return [np.asarray(pick(value, column.path), float) for column in self.columns]

    def too_many(self, count: int) -> str:
        return f"{self.name} has {count} entities, but env.max_entities is {self.rows}. Raise it, in a new run."

    def write(self, observation: Any, field: np.ndarray, row: int, agent: int) -> None:
        arrays = self.arrays(observation)
        count = len(arrays[0])
        if count > self.rows:
            raise InputError(self.too_many(count))
        table = field[row, agent].reshape(self.rows, self.width)
        table[count:] = 0
        table[:count, 0] = 1
        start = 1
        for array, column in zip(arrays, self.columns):
            values = array.reshape(count, *column.shape)
            if column.kind == "categorical":
                values = values - np.ravel(column.space.start)
                if ((values < 0) | (values >= column.categories) | (values % 1 != 0)).any():
                    raise InputError(f"{self.name} holds a value outside its space, {column.space}.")
            table[:count, start : start + column.shape[0]] = values
            start += column.shape[0]

    def present(self, stored: np.ndarray) -> np.ndarray:
        """Return which rows of the `stored` values [..., size] are real, as [..., rows]."""
        return stored[..., :: self.width] != 0


@dataclass(frozen=True)
class EdgePart(PaddedPart):
    """A Graph's edges. The first column is an edge's source and target, and the others are its features."""

    @property
    def name(self) -> str:
        return f"{super().name}.edges"

    @property
    def element_space(self) -> Any:
        links = spaces.Box(0, np.iinfo(np.int32).max, (2,), np.int32)
        return spaces.Tuple([links] if self.space.edge_space is None else [links, self.space.edge_space])

    def _arrays(self, value: Any) -> list[np.ndarray]:
        if value.edge_links is None or not len(value.edge_links):
            return [np.zeros(0) for _ in self.columns]
        arrays = [np.asarray(pick((value.edge_links, value.edges), column.path), float) for column in self.columns]
        nodes = len(pick(value.nodes, next(leaves(self.space.node_space))[0]))
        if not 0 <= arrays[0].min() <= arrays[0].max() < nodes:
            raise InputError(f"{self.name} links a node that does not exist: the graph has {nodes} nodes.")
        return arrays

    def too_many(self, count: int) -> str:
        return f"{super().name} has {count} edges, but env.max_edges is {self.rows}. Raise it, in a new run."


class EntitySet(NamedTuple):
    """A set, with the parts that belong to it."""

    part: ObservationPart
    presence: ObservationPart | None
    edges: EdgePart | None

    @property
    def rows(self) -> int:
        return self.part.rows if isinstance(self.part, PaddedPart) else self.part.space.shape[0]


def entity_sets(parts: Sequence[ObservationPart]) -> list[EntitySet]:
    presence = {part.table: part for part in parts if isinstance(part, PresencePart)}
    edges = {part.path: part for part in parts if isinstance(part, EdgePart)}
    return [EntitySet(part, presence.get(part.path), edges.get(part.path)) for part in parts if part.kind == "set"]
