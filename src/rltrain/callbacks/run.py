"""The `run` that a callback's hooks get. Its members without an underscore are public."""

import copy
from pathlib import Path
from typing import Any

from rltrain.algorithms.base import Algorithm
from rltrain.envs.restore.calls import Call
from rltrain.envs.restore.lasting_state import check_plain
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError


class Envs:
    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each training env, and return their answers. A batched simulator gives one answer."""
        for argument in (*arguments, *keywords.values()):
            check_plain(argument, f"an argument of {name}")
        return self._envs.call_all(Call(name, copy.deepcopy(arguments), copy.deepcopy(keywords)))


class Run:
    def __init__(self, algorithm: Algorithm, envs: VectorEnv, folder: Path, total_steps: int) -> None:
        self.steps = 0
        self.total_steps = total_steps
        self.folder = folder
        self.rank = algorithm.context.ranks.rank
        self.envs = Envs(envs)
        self._algorithm = algorithm
        self._algorithm_was_read = False
        self._logged: dict[str, tuple[float, int]] = {}  # the sum and the count of each tag's values
        self._wants_stop = False

    @property
    def algorithm(self) -> Algorithm:
        if not self._algorithm_was_read:  # from now on, a callback may change what compiled code has assumed
            self._algorithm_was_read = True
            self._algorithm.context.compiler.guard()
        return self._algorithm

    def log(self, tag: str, value: float) -> None:
        """Add a number to the next logged row, which shows the mean of those with this tag."""
        if not isinstance(tag, str) or tag in ("", "step"):
            raise InputError(f"run.log takes a name such as 'mine/level' and a number, but the name is {tag!r}.")
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"run.log takes one number, but {tag} is {value!r:.60}.") from None
        total, count = self._logged.get(tag, (0.0, 0))
        self._logged[tag] = total + number, count + 1

    def stop(self) -> None:
        """Save and stop, once this update's hooks have run."""
        self._wants_stop = True
