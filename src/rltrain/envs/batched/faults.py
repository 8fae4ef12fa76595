"""Checks a simulator's values without making the host wait for a device at each step."""

import torch
from torch import Tensor

from rltrain.errors import InputError


class Faults:
    """A fault on the host is raised at once. One on a device is kept there until `raise_any`."""

    def __init__(self) -> None:
        self.pending: dict[str, Tensor] = {}

    def check(self, is_wrong: Tensor, message: str) -> None:
        found = is_wrong.any()
        if not found.is_cpu:
            self.pending[message] = found | self.pending[message] if message in self.pending else found
        elif found:
            raise InputError(message)

    def raise_any(self) -> None:
        pending, self.pending = self.pending, {}
        found = torch.stack(list(pending.values())).tolist() if pending else []
        if any(found):
            raise InputError(list(pending)[found.index(True)])
