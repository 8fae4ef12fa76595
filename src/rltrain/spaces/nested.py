"""Takes nested Dict and Tuple spaces apart into their leaves, and puts values back together."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

Path = tuple[str | int, ...]

SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
SUPPORTED_IN_WORDS = "Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those"


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the space of each leaf. Dict keys are sorted, so that their order in the env never matters."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, (*path, index))
    else:
        yield path, space


def assemble(space: spaces.Space, values: Iterator[Any]) -> Any:
    """Build a value of `space` from one value for each of its `leaves`."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(space[key], values) for key in sorted(space.spaces, key=str)}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, values) for part in space.spaces)
    return next(values)


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def key_of(path: Path) -> str:
    """Return the dotted key by which a user names this path."""
    return ".".join(map(str, path))


def is_within(path: Path, key: str) -> bool:
    return any(key_of(path[:length]) == key for length in range(1, len(path) + 1))


def dotted(root: str, path: Path) -> str:
    return ".".join([root, *map(str, path)])


def describe_space(space: spaces.Space) -> str:
    """Describe a space briefly. A Box's own `repr` prints every bound."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {describe_space(space[key])}" for key in sorted(space.spaces, key=str)) + "}"
    if isinstance(space, spaces.Tuple):
        return "(" + ", ".join(map(describe_space, space.spaces)) + ")"
    if isinstance(space, spaces.Sequence):
        return f"Sequence({describe_space(space.feature_space)})"
    if isinstance(space, spaces.Graph):
        edges = "" if space.edge_space is None else f", {describe_space(space.edge_space)}"
        return f"Graph({describe_space(space.node_space)}{edges})"
    return f"Box({'x'.join(map(str, space.shape))})" if isinstance(space, spaces.Box) else str(space)
