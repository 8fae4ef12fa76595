"""Checkpoints of released formats hold checksums, so each value must keep the one that it had there."""

import functools
import itertools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch

from rltrain.state.checksums import checksum


def examples():
    shared = [1, 2]
    circle = SimpleNamespace(first=shared, second=shared)
    circle.itself = circle
    deep = [1]
    for _ in range(20):
        deep = [deep, 2]
    return [
        [None, True, 1, 0.5, "a", b"b", 1j, np.float32(0.1), np.bool_(True), np.str_("c"), np.datetime64("2020")],
        {"a": deque([(1, 2)]), 3: {4, (5, (6, (7,)))}, "b": bytearray(b"xy")},
        [np.arange(6.0).reshape(2, 3), np.array([{}, 1], object), torch.arange(3)],
        [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), itertools.count(3)],
        functools.partial(lambda x, y=2: shared, 1, y=3),
        circle,
        deep,
        list(range(60_000)),
    ]


def test_values_keep_the_checksums_that_were_released():
    released = [3704589840, 160475950, 2898907000, 564144652, 1039136485, 3634593080, 2756536123, 2819096610]
    assert [checksum(value, []) for value in examples()] == released
