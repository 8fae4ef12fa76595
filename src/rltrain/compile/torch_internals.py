"""The private and experimental parts of torch that compiling uses.

This is imported only when compiling begins. If a release of torch moves one of these, training runs eagerly.
"""
# ruff: noqa: F401

from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.user_defined import UserDefinedClassVariable, UserDefinedObjectVariable
from torch._functorch import config as lowering_config
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config, inductor_prims
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.utils import clear_caches
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._mode_utils import no_dispatch
