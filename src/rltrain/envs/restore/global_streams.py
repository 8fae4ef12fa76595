"""Gives each env its own stream of the global generators, which some draw from instead of their own."""

from collections.abc import Callable
from typing import Any, TypeVar

from rltrain.system.global_random import States, generators, get_states, same_state, seed_generators, set_states

Result = TypeVar("Result")

# Swapping all three generators costs more than a small env's step, so it is kept up only for those that an env
# has drawn from within this many calls of a seeded reset.
TRIAL_CALLS = 32


class GlobalStreams:
    """One env's own states of the global generators, from a seed.

    What it draws then depends neither on the other envs in its process nor on a resume. An env that is known
    not to draw from them needs no trial.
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
                self.in_use = [
                    name
                    for name in names
                    if name in self.in_use or not same_state(name, before[name], self.states[name])
                ]
