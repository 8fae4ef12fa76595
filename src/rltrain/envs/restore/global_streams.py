"""Gives each env its own state of the global random generators, since some envs use those instead of `np_random`."""

from collections.abc import Callable
from typing import Any, TypeVar

from rltrain.system.global_random import States, generators, get_states, same_state, seed_generators, set_states

Result = TypeVar("Result")

# Swapping the generators' states costs more than a small env's step. So after this many calls since a seeded reset,
# only the generators that the env has used are swapped.
TRIAL_CALLS = 32


class GlobalStreams:
    """Swaps in one env's generator states around each call to that env.

    Its random numbers then depend neither on the other envs in the process nor on a resume. `may_draw=False` is for an
    env that is known not to use the global generators.
    """

    def __init__(self, seed: int, may_draw: bool = True) -> None:
        self.seed = seed
        self.states: States = {}
        self.in_use: list[str] = []
        self.calls = 0 if may_draw else TRIAL_CALLS

    def call(self, function: Callable[[Any], Result], argument: Any) -> Result:
        self.calls += 1
        is_trial = self.calls <= TRIAL_CALLS
        if not is_trial and not self.in_use:
            return function(argument)
        names = generators() if is_trial else self.in_use
        outer = get_states(names)
        if unseeded := [name for name in names if name not in self.states]:
            seed_generators(self.seed, unseeded)
            self.states |= get_states(unseeded)
        before = {name: self.states[name] for name in names}
        set_states(before)
        try:
            return function(argument)
        finally:
            self.states |= get_states(names)
            set_states(outer)
            if is_trial:
                drawn_from = {name for name in names if not same_state(name, before[name], self.states[name])}
                self.in_use = [name for name in names if name in self.in_use or name in drawn_from]
