"""Saves, restores and seeds the global random generators of Python, NumPy and torch, which users' code may use."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rltrain.seeding import derive_env_seed

States = dict[str, Any]


def generators() -> list[str]:
    """Return the names of the generators in this process. A worker has torch only if the user's code imports it."""
    if not (torch := sys.modules.get("torch")):
        return ["python", "numpy"]
    return ["python", "numpy", "torch", "cuda"] if torch.cuda.is_initialized() else ["python", "numpy", "torch"]


def get_states(names: list[str] | None = None) -> States:
    return {name: _get(name) for name in names or generators()}


def _get(name: str) -> Any:
    if name == "cuda":
        return sys.modules["torch"].cuda.get_rng_state().numpy()
    if name == "torch":
        return sys.modules["torch"].get_rng_state().numpy()
    return random.getstate() if name == "python" else np.random.get_state()


def set_states(states: States) -> None:
    for name, state in states.items():
        if name == "python":
            random.setstate((state[0], tuple(state[1]), state[2]))
        elif name == "numpy":
            np.random.set_state(tuple(state))
        elif name in generators():
            torch = sys.modules["torch"]
            (torch.cuda if name == "cuda" else torch).set_rng_state(torch.from_numpy(state))


def seed_generators(seed: int, names: list[str] | None = None) -> None:
    global_seed = derive_env_seed(seed, "global")
    for name in names or generators():
        if name == "cuda":
            sys.modules["torch"].cuda.manual_seed(global_seed)
        elif name == "torch":
            sys.modules["torch"].default_generator.manual_seed(global_seed)
        else:
            (random if name == "python" else np.random).seed(global_seed)


def seed_cuda(device: str, seed: int) -> None:
    """Select the GPU and seed its generator, which exists only once the GPU is in use."""
    sys.modules["torch"].cuda.set_device(device)
    seed_generators(seed, ["cuda"])


@contextmanager
def global_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, and restore their states afterwards."""
    outer = get_states()
    seed_generators(seed)
    try:
        yield
    finally:
        set_states(outer)
