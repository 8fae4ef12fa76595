"""Keeps the batch size symbolic while a user's code is traced for export, and explains a failure."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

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
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if is_user_module(name) and "len" not in getattr(module, "__dict__", ["len"]):
                stack.enter_context(patch.object(module, "len", _symbolic_len, create=True))
        try:
            yield
        except Exception as error:
            raise RunError(_explain(error.__cause__ or error, is_user_module)) from error


def _explain(cause: BaseException, is_user_module: Callable[[str], bool]) -> str:
    if "inferred a static shape" in str(cause):
        return (
            "torch cannot export this network: it turns the batch size into a Python number, as int() or a loop does. "
            "Use tensor operations on the whole batch, with x.shape[0] or -1 for its size."
        )
    first, *others = str(cause).strip().splitlines() or [type(cause).__name__]
    detail = next((line.lstrip("- ") for line in others if line.strip()), "") if first.endswith(":") else ""
    return f"torch cannot export this network{last_own_line(cause, is_user_module)}: {first} {detail}".rstrip()
