"""The walk through a user's objects that checksums, identities and saved attributes share. It imports no torch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Parts = Iterable[tuple[Any, Any]]  # values, each after a label of the caller's choice


def walk(
    roots: Parts,
    parts_of: Callable[[Any, Any], Parts | None],
    max_depth: int,
    skipped: Iterable[Any] = (),
    *,
    breadth_first: bool = False,
    repeat_containers: bool = False,
) -> Iterator[tuple[Any, Any]]:
    """Yield the label and value of every leaf: a value at `max_depth`, or one for which `parts_of` returns None.

    Objects may refer to each other in circles, so each is entered once. With `repeat_containers`, one that has no
    attributes, such as a list, is entered wherever it appears.
    """
    visited = {id(value): value for value in skipped if value is not None}  # holding them keeps their ids unique
    pending = deque([(iter(roots), 0)])
    enqueue = pending.append if breadth_first else pending.appendleft
    while pending:
        siblings, depth = pending[0]
        for label, value in siblings:
            if id(value) in visited:
                continue
            if depth == max_depth or (parts := parts_of(label, value)) is None:
                yield label, value
                continue
            if hasattr(value, "__dict__") or not repeat_containers:
                visited[id(value)] = value
            enqueue((iter(parts), depth + 1))
            break
        else:
            pending.popleft()


def has_state_dict(value: Any) -> bool:
    # The class is asked, because some wrappers forward every unknown name to what they wrap.
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
