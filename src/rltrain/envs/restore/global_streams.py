"""Gives each env its own state of the global random generators, since some envs use those instead of `np_random`."""

import ctypes
import pickle
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rltrain.system.global_random import States, generators, get_states, seed_generators, set_states

Result = TypeVar("Result")

# Swapping the generators' states costs more than a small env's step. So after this many calls since a seeded reset,
# only the generators that the env has used are swapped.
TRIAL_CALLS = 32
KEY_WORDS = 624  # of a Mersenne Twister
_NUMPY: Any = np.random  # its type stubs leave out some of its functions


class GlobalStreams:
    """Swaps in one env's generator states around each call to that env.

    Its random numbers then depend neither on the other envs in the process nor on a resume. `may_draw=False` is for an
    env that is known not to use the global generators. Those that its code has `named` are always swapped, since its
    first draw may come late.
    """

    def __init__(self, seed: int, may_draw: bool = True, named: Collection[str] = ()) -> None:
        self.seed = seed
        self.states: States = {}
        self.in_use = [name for name in generators() if name in named]
        self.calls = 0 if may_draw else TRIAL_CALLS

    def reseed(self, seed: int) -> None:
        """Start the streams again from `seed`, and keep what is known about which of them are used."""
        self.seed = seed
        self.states = {}

    def call(self, function: Callable[[Any], Result], argument: Any) -> Result:
        self.calls += 1
        is_trial = self.calls <= TRIAL_CALLS
        if not is_trial and not self.in_use:
            return function(argument)
        names = generators() if is_trial else self.in_use
        outer = {name: _take(name) for name in names}
        for name in names:
            if name not in self.states:
                seed_generators(self.seed, [name])
                self.states[name] = _take(name)
            _put(name, self.states[name])
        try:
            return function(argument)
        finally:
            for name in names:
                before, self.states[name] = self.states[name], _take(name)
                _put(name, outer[name])
                if is_trial and name not in self.in_use and not _same(before, self.states[name]):
                    self.in_use.append(name)


class _Twister(NamedTuple):
    """NumPy's global state. `get_state` and `set_state` take 40 microseconds each, so it is copied from memory."""

    words: bytes  # the key, and then the position in it
    spare_normal: float | None  # NumPy draws normal numbers in pairs


@lru_cache(1)
def _memory_of(generator: np.random.MT19937) -> memoryview:
    words = (ctypes.c_uint32 * (KEY_WORDS + 1)).from_address(generator.ctypes.state_address)
    return memoryview(words).cast("B")


def _take(name: str) -> Any:
    """Return a generator's state. That may advance it, so `_put` must follow."""
    if name != "numpy" or type(generator := _NUMPY.get_bit_generator()) is not np.random.MT19937:
        return get_states([name])[name]
    memory = _memory_of(generator)
    words = memory.tobytes()
    normal = np.random.standard_normal()
    return _Twister(words, normal if memory.tobytes() == words else None)


def _put(name: str, state: Any) -> None:
    if not isinstance(state, _Twister):
        set_states({name: state})
    elif state.spare_normal is None and type(generator := _NUMPY.get_bit_generator()) is np.random.MT19937:
        _memory_of(generator)[:] = state.words
        _NUMPY.set_bit_generator(generator)  # this drops any spare normal number
    else:
        *key, position = memoryview(state.words).cast("I").tolist()
        _NUMPY.set_state(("MT19937", key, position, state.spare_normal is not None, state.spare_normal or 0.0))


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    return first == second if isinstance(first, tuple) else pickle.dumps(first) == pickle.dumps(second)
