"""Nested dicts and named tuples of tensors, handled as one value."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

Tree = TypeVar("Tree")
Tensors = dict[str, Tensor]


def tree_map(function: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Apply `function` to every tensor, in a fixed order; other leaves stay."""
    result: Any = tree
    if isinstance(tree, Tensor):
        result = function(tree)
    elif isinstance(tree, dict):
        result = {key: tree_map(function, value) for key, value in tree.items()}
    elif isinstance(tree, tuple):
        result = getattr(tree, "_make", tuple)([tree_map(function, value) for value in tree])
    return result


def flatten(tree: Any, leaves: list[Tensor], form: list[Any]) -> None:
    """Append every tensor to `leaves`, in the order of `tree_map`, and the tree's structure and shapes to `form`."""
    is_dict = isinstance(tree, dict)
    form.append(tuple(tree) if is_dict else (type(tree), len(tree)))
    for value in tree.values() if is_dict else tree:
        if isinstance(value, Tensor):
            leaves.append(value)
            form += value.shape, value.dtype, value.is_cpu
        elif isinstance(value, dict | tuple):
            flatten(value, leaves, form)
        elif value is None:
            form.append(None)
        else:
            raise TypeError(f"a step takes tensors, None, and dicts and tuples of them, but got {value!r:.40}.")


def collect_leaves(tree: Any, leaves: list[Tensor]) -> list[Tensor]:
    """Append every tensor to `leaves`, in the order of `tree_map`, and return that list."""
    flatten(tree, leaves, [])
    return leaves


def with_leaves(tree: Tree, tensors: Iterable[Tensor]) -> Tree:
    """Return a tree of the same structure that holds these tensors. This is the inverse of `collect_leaves`."""
    return builder_of(tree)(iter(tensors))


def builder_of(tree: Any) -> Callable[[Iterator[Tensor]], Any]:
    """Return a fast `with_leaves` for this tree's structure. A compiled call uses it to rebuild every result."""
    if isinstance(tree, Tensor):
        return next
    if isinstance(tree, dict):
        if all(isinstance(value, Tensor) for value in tree.values()):
            keys = list(tree)
            return lambda tensors: dict(zip(keys, tensors))
        entries = [(key, builder_of(value)) for key, value in tree.items()]
        return lambda tensors: {key: build(tensors) for key, build in entries}
    if isinstance(tree, tuple):
        make = getattr(tree, "_make", tuple)
        parts = [builder_of(value) for value in tree]
        return lambda tensors: make([build(tensors) for build in parts])
    return lambda _: tree


def take(tree: Tree, index: Any) -> Tree:
    return tree_map(lambda tensor: tensor[index], tree)


def zero_where(done: Tensor, tree: Tree) -> Tree:
    """Zero the entries of `tree` where `done`, which matches its leading axes."""
    return tree_map(lambda tensor: tensor * ~done.reshape(done.shape + (1,) * (tensor.dim() - done.dim())), tree)


def masked_mean(values: Tensor, valid: Tensor | None) -> Tensor:
    """Return the mean of the values where `valid` is true, or of all of them if it is None."""
    return values.mean() if valid is None else (values * valid).sum() / valid.sum().clamp(min=1)


def copy_into(tree: Any, source: Any) -> None:
    """Overwrite every tensor in place, so that compiled graphs see the change."""
    if isinstance(tree, Tensor):
        tree.detach().copy_(source)
    else:
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            copy_into(tree[key], source[key])
