"""Refuses what Dynamo would trace into something other than the eager code, so that such a function stays eager."""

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
# These change which memory a tensor stands for, or its shape.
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
    """Dynamo would replay a copy of a Python generator's state, and so draw the same number on every call."""
    with (
        dynamo_config.patch(_SETTINGS),
        patch.object(RandomVariable, "is_supported_random_obj", staticmethod(lambda _: False)),
        patch.object(UserDefinedObjectVariable, "_supported_random_functions", staticmethod(set)),
        _guarding_class_attributes() if torch.__version__ < "2.13" else nullcontext(),
    ):
        yield


def _guarding_class_attributes() -> AbstractContextManager[Any]:
    """An older Dynamo takes a number that is read through a class, as in `Config.weight`, for a constant."""
    read = UserDefinedClassVariable.var_getattr

    def read_guarded(owner: Any, translator: Any, name: str) -> Any:
        found = read(owner, translator, name)
        if owner.source and isinstance(found, ConstantVariable) and not name.startswith("__"):
            return VariableTracker.build(translator, found.value, AttrSource(owner.source, name))
        return found

    return patch.object(UserDefinedClassVariable, "var_getattr", read_guarded)


def cannot_follow(error: Exception) -> UntraceableError:
    frames = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
    return UntraceableError(f"torch.compile cannot follow it{_place(frames)} (see train.log)")


def check_traceable(module: GraphModule, guards: Sequence[Any]) -> None:
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        if node.op == "call_method" and name == "item":
            raise UntraceableError(f"it turns a tensor into a Python number{_place_of(node)}")
        if node.op.startswith("call") and name in _REBINDING and getattr(node.args[0], "op", "") == "placeholder":
            raise UntraceableError(f"it assigns to a tensor's data or reshapes it in place{_place_of(node)}")
    # Dynamo looks past functools.cache, and would work the cached value out again on every call.
    if any(".__wrapped__" in guard.name and "__import_torch" not in guard.name for guard in guards):
        raise UntraceableError("it calls a cached function. Keep the value in an attribute instead")


def _place_of(node: Node) -> str:
    return _place(re.findall(r'File "(.*)", line (\d+)', node.stack_trace or ""))


def _place(frames: Sequence[tuple[str, Any]]) -> str:
    """Return the last line outside rltrain and torch, as in " at my_ppo.py:12"."""
    libraries = str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), sysconfig.get_path("stdlib")
    own = [f" at {Path(file).name}:{line}" for file, line in frames if not file.startswith(libraries)]
    return own[-1] if own else ""
