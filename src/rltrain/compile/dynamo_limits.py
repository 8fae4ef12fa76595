"""Refuses code whose Dynamo trace would behave differently from the eager code, so that it stays eager."""

import re
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule, Node

from rltrain.compile.fallbacks import UntraceableError
from rltrain.compile.torch_internals import (
    AttrSource,
    ConstantVariable,
    RandomVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    VariableTracker,
    dynamo_config,
)

_SETTINGS = {
    "trace_autograd_ops": True,  # so that the gradient and the optimiser are in the same graph as the loss
    "allow_rnn": True,
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,  # or it would draw from torch's generator in place of NumPy's
    "specialize_float": True,
}
# These operations change a tensor's storage or shape in place.
_REBINDING = (
    "set_",
    "shallow_copy_data_",
    "resize_",
    "resize_as_",
    "as_strided_",
    "t_",
    "transpose_",
    "squeeze_",
    "unsqueeze_",
)


@contextmanager
def faithful_tracing() -> Iterator[None]:
    """Configure Dynamo, and stop it from tracing Python's `random`, which would draw the same number on every call."""
    with (
        dynamo_config.patch(_SETTINGS),
        patch.object(RandomVariable, "is_supported_random_obj", staticmethod(lambda _: False)),
        patch.object(UserDefinedObjectVariable, "_supported_random_functions", staticmethod(set)),
        _guarding_class_attributes() if torch.__version__ < "2.13" else nullcontext(),
    ):
        yield


def _guarding_class_attributes() -> AbstractContextManager[Any]:
    """Make an older Dynamo guard a class attribute such as `Config.weight`, which it would take for a constant."""
    read = UserDefinedClassVariable.var_getattr

    def read_guarded(owner: Any, translator: Any, name: str) -> Any:
        variable = read(owner, translator, name)
        if owner.source and isinstance(variable, ConstantVariable) and not name.startswith("__"):
            return VariableTracker.build(translator, variable.value, AttrSource(owner.source, name))
        return variable

    return patch.object(UserDefinedClassVariable, "var_getattr", read_guarded)


def untraceable_error(error: Exception) -> UntraceableError:
    frames = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
    return UntraceableError(f"torch.compile cannot follow it{_user_line(frames)} (see train.log)")


def check_traceable(module: GraphModule, guards: Sequence[Any]) -> None:
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        if node.op == "call_method" and name == "item":
            raise UntraceableError(f"it turns a tensor into a Python number{_user_line_of(node)}")
        if node.op.startswith("call") and name in _REBINDING and getattr(node.args[0], "op", "") == "placeholder":
            raise UntraceableError(f"it assigns to a tensor's data or reshapes it in place{_user_line_of(node)}")
    # Dynamo bypasses functools.cache, and would recompute the cached value on every call.
    if any(".__wrapped__" in guard.name and "__import_torch" not in guard.name for guard in guards):
        raise UntraceableError("it calls a cached function. Keep the value in an attribute instead")


def _user_line_of(node: Node) -> str:
    return _user_line(re.findall(r'File "(.*)", line (\d+)', node.stack_trace or ""))


def _user_line(frames: Sequence[tuple[str, Any]]) -> str:
    """Return the innermost line outside rltrain, torch and the standard library, as in " at my_ppo.py:12"."""
    libraries = str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), sysconfig.get_path("stdlib")
    user_lines = [f" at {Path(file).name}:{line}" for file, line in frames if not file.startswith(libraries)]
    return user_lines[-1] if user_lines else ""
