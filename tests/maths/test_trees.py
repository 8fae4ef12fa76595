"""Nested tensors."""

import pytest
import torch
from torch import tensor

from rltrain.maths.trees import collect_leaves, copy_into, with_leaves, zero_where


def test_leaves_are_collected_and_put_back_in_the_same_order():
    tree = {"b": tensor(1), "a": (tensor(2), None, {"c": tensor(3)})}
    leaves = collect_leaves(tree, [])
    assert leaves == [1, 2, 3]
    assert with_leaves(tree, [10 * leaf for leaf in leaves]) == {"b": 10, "a": (20, None, {"c": 30})}
    with pytest.raises(TypeError, match=r"but got 0\.5"):
        collect_leaves((0.5,), [])


def test_zeroing_follows_the_leading_axes():
    zeroed = zero_where(tensor([True, False]), {"state": torch.full((2, 2), 3.0)})
    assert zeroed["state"].tolist() == [[0, 0], [3, 3]]


def test_copying_writes_into_the_same_tensors_even_parameters():
    parameter = torch.zeros(1, requires_grad=True)
    copy_into({"pair": (torch.zeros(1), parameter)}, {"pair": [tensor([1.0]), tensor([2.0])]})
    assert parameter.tolist() == [2]
