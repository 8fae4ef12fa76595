"""The processes of one data-parallel run. With a single rank, every operation here does nothing."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rltrain.errors import RunError

# gloo and NCCL give these messages when another rank has gone.
_PEER_IS_GONE = re.compile(r"(closed|reset) by peer|broken pipe|remote process exit|timed out", re.IGNORECASE)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        """Read the ranks from torchrun's variables. WORLD_SIZE alone, as a scheduler may set it, is ignored."""
        if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
            return cls()
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, default)) for name, default in names.items()))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        use_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo")
        try:
            yield
        finally:
            dist.destroy_process_group()

    def sum(self, tensor: Tensor) -> Tensor:
        """Add `tensor` up over the ranks, in place."""
        if self.count > 1:
            with self._explaining_errors():
                dist.all_reduce(tensor)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """Take the largest of each entry over the ranks, in place."""
        if self.count > 1:
            with self._explaining_errors():
                dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            with self._explaining_errors():
                dist.all_gather_object(values, value)
        return values

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if _PEER_IS_GONE.search(str(error)):
                raise RunError(f"rank {self.rank} lost contact with another rank, which has probably died.") from error
            raise RunError(f"rank {self.rank} could not communicate with the other ranks: {error}") from error
