"""What rltrain takes from torch's private or experimental modules to compile.

It is imported only when compiling begins, so a release of torch that moves one of these costs speed, and no run.
"""

from torch._functorch import config as lowering_config
from torch._guards import TracingContext, tracing
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._mode_utils import no_dispatch

__all__ = [
    "AsyncCompile",
    "CppPythonBindingsCodeCache",
    "CppScheduling",
    "FakeTensorMode",
    "ShapeEnv",
    "TracingContext",
    "compile_fx",
    "compile_fx_inner",
    "lowering_config",
    "make_fx",
    "no_dispatch",
    "tracing",
]
