"""What a checkpoint can hold."""

import json
import random
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from rltrain.checkpoint.archive import read_archive, read_plain_entry, write_archive
from rltrain.errors import InputError
from rltrain.state.encoding import digest

DTYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 g c8 c16 >f4 U3 S3 M8[s] m8[ms] i4,f8".split()  # noqa: SIM905
TORCH_DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.complex128]


def round_trip(value):
    write_archive(Path("a"), {"value": value})
    return read_archive(Path("a"))[0]["value"]


@pytest.mark.parametrize(
    "value",
    [
        {0: 1.0, "0": 2, 0.5: True, True: None, None: "x", (1, ("a", 2)): [], b"\xff": ()},
        {"$tensor": "value", "inner": {"$array": 1}, "more": [{"$tuple": [1]}, {"$items": []}]},
        [float("nan"), float("inf"), -0.0, 2**130, "1e3", "é\n", 1 + 2j, {}],
        [deque([1, (2,)], maxlen=3), deque(), {1}, frozenset({(1, 2)})],
        {np.int64(3): np.float32(0.1), np.str_("a"): np.bool_(True), "b": np.float64("nan"), "c": np.str_("")},
        random.Random(0).getstate(),
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
        {0: np.zeros(1), "0": np.ones(1), "a/b": torch.zeros(1), "a": {"b": torch.ones(1)}},
    ],
    ids=range(9),
)
def test_plain_values_come_back_with_their_types_and_keys(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_and_scalars_of_any_plain_dtype(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    written = [array, array.T[::-1], array[:0], array[0, 1, ...], array[1, 2]]
    for found, expected in zip(round_trip(written), written, strict=True):
        assert (found.dtype, found.shape, repr(found)) == (expected.dtype, expected.shape, repr(expected))
        assert np.isscalar(found) or found.flags.writeable


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_tensors_of_any_plain_dtype(dtype):
    tensor = torch.arange(6).reshape(2, 3).to(dtype)
    written = OrderedDict(whole=tensor, again=tensor, view=tensor.T, empty=tensor[:0], one=tensor[1, 2])
    found = round_trip(written)
    assert all(found[name].dtype == dtype and torch.equal(found[name], each) for name, each in written.items())


def test_what_a_checkpoint_cannot_hold_is_named_and_the_old_file_stays():
    write_archive(Path("a"), {"best": np.float32(1.5), "chunks": ("x",)})
    itself = []
    itself.append(itself)
    for value, message in [
        ({"rng": [np.random.default_rng()]}, "a Generator, at value/rng/0"),
        ({Path("x"): 1}, "PosixPath"),
        (np.array([{}]), "an array of objects"),
        (np.ma.array([1], mask=[True]), "a masked array"),
        (torch.eye(2).to_sparse(), "a sparse"),
        (itself, "contains itself"),
    ]:
        with pytest.raises(InputError, match=message):
            round_trip(value)
    assert (read_plain_entry(Path("a"), "best"), read_plain_entry(Path("a"), "chunks")) == (1.5, ("x",))


def test_in_format_1_a_users_key_is_no_tag():
    plain = [{"$tuple": [1]}, {"$tensor": "x"}, {"$array": [1]}]
    tensors = {"weight": torch.ones(1)}
    text = json.dumps({"plain": plain, "weight": {"$tensor": "weight"}})
    safetensors.torch.save_file(tensors, "a", {"format_version": "1", "tree": text, "sha256": digest(tensors, text)})
    assert read_archive(Path("a")) == ({"plain": plain, "weight": torch.ones(1)}, 1)
