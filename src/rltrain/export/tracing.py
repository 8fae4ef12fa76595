"""Keeps the batch size symbolic while a user's code is traced for export, and finds any line that makes it constant."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from rltrain.errors import RunError
from rltrain.system.imports import own_code
from rltrain.system.tracebacks import last_own_line


def _symbolic_len(value: Any) -> int:
    """Return a symbolic length. Python's `len` returns a plain integer, which would make the size a constant."""
    return value.shape[0] if isinstance(value, Tensor) else len(value)


@contextmanager
def tracing(policy: nn.Module) -> Iterator[None]:
    """Wrap the export of `policy`, and turn a failure into a message that names the user's line, if there is one."""
    is_user_module = own_code(*(type(module) for module in policy.modules()))
    constant_size_lines: list[str] = []
    callers = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}

    def record_user_line(convert: Callable[[torch.SymInt], int]) -> Callable[[torch.SymInt], int]:
        def to_integer(size: torch.SymInt) -> int:
            for frame, number in traceback.walk_stack(inspect.currentframe()):
                if is_user_module(frame.f_globals.get("__name__") or "") and frame not in callers:
                    constant_size_lines.append(f"{Path(frame.f_code.co_filename).name}:{number}")
                    break
            return convert(size)

        return to_integer

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if is_user_module(name) and "len" not in getattr(module, "__dict__", ["len"]):
                stack.enter_context(patch.object(module, "len", _symbolic_len, create=True))
        for name in ("__int__", "__index__"):
            stack.enter_context(patch.object(torch.SymInt, name, record_user_line(getattr(torch.SymInt, name))))
        try:
            yield
        except Exception as error:
            raise RunError(_explain(error.__cause__ or error, constant_size_lines, is_user_module)) from error


def _explain(cause: BaseException, constant_size_lines: list[str], is_user_module: Callable[[str], bool]) -> str:
    where = last_own_line(cause, is_user_module)
    if constant_size_lines and not where:
        return (
            f"torch cannot export this network: {constant_size_lines[0]} turns the batch size into a Python number. "
            "Use tensor operations on the whole batch there, with x.shape[0] or -1 for its size."
        )
    first, *others = str(cause).strip().splitlines() or [type(cause).__name__]
    detail = next((line.lstrip("- ") for line in others if line.strip()), "") if first.endswith(":") else ""
    return f"torch cannot export this network{where}: {first} {detail}".rstrip()
