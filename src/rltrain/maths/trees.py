"""Nested dicts and named tuples of tensors, handled as one value."""

from collections.abc import Callable, Iterable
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


def collect_leaves(tree: Any, found: list[Tensor]) -> list[Tensor]:
    """Append every tensor to `found`, in the order of `tree_map`."""
    for value in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, dict | tuple):
            collect_leaves(value, found)
        elif value is not None:
            raise TypeError(f"a step takes tensors, None, and dicts and tuples of them, but got {value!r:.40}.")
    return found


def with_leaves(tree: Tree, tensors: Iterable[Tensor]) -> Tree:
    """A tree of the same form that holds these tensors: the inverse of `collect_leaves`."""
    remaining = iter(tensors)
    return tree_map(lambda _: next(remaining), tree)


def take(tree: Tree, index: Any) -> Tree:
    return tree_map(lambda tensor: tensor[index], tree)


def zero_where(done: Tensor, tree: Tree) -> Tree:
    """Zero the entries of `tree` where `done`, which matches its leading axes."""
    return tree_map(lambda tensor: tensor * ~done.reshape(done.shape + (1,) * (tensor.dim() - done.dim())), tree)


def copy_into(tree: Any, source: Any) -> None:
    """Overwrite every tensor in place, which is how compiled graphs see the change."""
    if isinstance(tree, Tensor):
        tree.detach().copy_(source)
    else:
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            copy_into(tree[key], source[key])
