"""Preallocated circular storage that is saved as immutable chunks."""

from typing import Any, Protocol

import torch

from rltrain.maths.trees import Tensors

CHUNK_BYTES = 32 * 2**20

Columns = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Chunks(Protocol):
    def put(self, tensors: Tensors) -> str:
        """Store the tensors permanently, and return the chunk's name."""

    def get(self, name: str) -> Tensors: ...


def bytes_per_row(columns: Columns) -> int:
    return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in columns.values())


class Ring:
    """A circular table. Row numbers count up from 0, row n is kept at n % capacity, and a row never changes."""

    def __init__(self, capacity: int, columns: Columns, device: torch.device) -> None:
        self.capacity = capacity
        self.written = 0
        self.device = device
        self.columns = {
            name: torch.empty(capacity, *shape, dtype=dtype, device=device) for name, (shape, dtype) in columns.items()
        }
        self.chunk_rows = max(1, CHUNK_BYTES // bytes_per_row(columns))
        self.saved: list[tuple[int, int, str]] = []

    def append(self, rows: Tensors) -> None:
        """Append rows. A float column may be new or missing, and is NaN in the rows that were written without it."""
        count = len(next(iter(rows.values())))
        assert count <= self.capacity
        if rows.keys() != self.columns.keys():
            rows = self._match_columns(rows, count)
        start = self.written % self.capacity
        fitting = min(count, self.capacity - start)
        for name, column in self.columns.items():
            if fitting == count:
                column[start : start + count] = rows[name]
            else:
                column[start:] = rows[name][:fitting]
                column[: count - fitting] = rows[name][fitting:]
        self.written += count

    def _match_columns(self, rows: Tensors, count: int) -> Tensors:
        for name in rows.keys() - self.columns.keys():
            self.columns[name] = torch.full((self.capacity, *rows[name].shape[1:]), torch.nan, device=self.device)
        absent = self.columns.keys() - rows.keys()
        return rows | {name: torch.full_like(self.columns[name][:count], torch.nan) for name in absent}

    def save(self, chunks: Chunks) -> dict[str, Any]:
        """Write only the rows that are new since the last save, a chunk at a time."""
        oldest = max(0, self.written - self.capacity)
        self.saved = [chunk for chunk in self.saved if chunk[1] > oldest]
        start = self.saved[-1][1] if self.saved else oldest
        while start < self.written:
            index = start % self.capacity
            count = min(self.chunk_rows, self.written - start, self.capacity - index)
            name = chunks.put({name: column[index : index + count] for name, column in self.columns.items()})
            self.saved.append((start, start + count, name))
            start += count
        return {"written": self.written, "chunks": [list(chunk) for chunk in self.saved]}

    def load(self, state: dict[str, Any], chunks: Chunks) -> None:
        self.saved = [tuple(chunk) for chunk in state["chunks"]]
        for start, _, name in self.saved:
            self.written = start
            self.append(chunks.get(name))
        self.written = state["written"]
