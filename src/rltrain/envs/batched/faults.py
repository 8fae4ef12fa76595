"""Checks a simulator's values without making the host wait for a device at each step."""

import torch
from torch import Tensor

from rltrain.errors import InputError


class Faults:
    """A failed check on the CPU raises at once. On a GPU, the result stays there until `raise_any` reads it."""

    def __init__(self) -> None:
        self.pending: dict[str, Tensor] = {}

    def check(self, is_wrong: Tensor, message: str) -> None:
        has_failed = is_wrong.any()
        if not has_failed.is_cpu:
            self.pending[message] = has_failed | self.pending[message] if message in self.pending else has_failed
        elif has_failed:
            raise InputError(message)

    def raise_any(self) -> None:
        pending, self.pending = self.pending, {}
        failures = torch.stack(list(pending.values())).tolist() if pending else []
        if any(failures):
            raise InputError(list(pending)[failures.index(True)])
