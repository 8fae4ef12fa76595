"""The C++ kernels that Inductor generates for a graph on a CPU."""

from collections.abc import Callable, Sequence
from functools import cached_property

from torch import Tensor

from rltrain.compile.libraries import INCLUDE, Library, exported
from rltrain.compile.program import addresses_of

HEAD = 'extern "C"  void  kernel('


class CppKernel:
    def __init__(self, name: str, types: list[str], source: str, group: "CppKernels") -> None:
        if source.count(HEAD) != 1:
            raise ValueError(f"a generated kernel has no line that begins with {HEAD}")
        self.name = name
        self.types = types
        self.definition = source.replace(INCLUDE, "").replace(HEAD, f"static __attribute__((noinline)) void {name}(")
        self.group = group

    def statement(self, addresses: Sequence[str]) -> str:
        """Return the C++ statement that calls this kernel."""
        operands = [f"({kind}){address}" for kind, address in zip(self.types, addresses, strict=True)]
        return f"{self.name}({', '.join(operands)});"

    @cached_property
    def function(self) -> Callable[[bytes], None]:
        return self.group.library.function(f"call_{self.name}")

    def __call__(self, *tensors: Tensor) -> None:
        self.function(addresses_of(tensors))


class CppKernels:
    """All the kernels of a graph. They are built as one library, and only when Python first calls one of them."""

    def __init__(self) -> None:
        self.kernels: list[CppKernel] = []

    def add(self, types: list[str], source: str) -> CppKernel:
        self.kernels.append(CppKernel(f"kernel{len(self.kernels)}", types, source, self))
        return self.kernels[-1]

    @cached_property
    def library(self) -> Library:
        definitions = []
        for kernel in self.kernels:
            body = kernel.statement([f"address[{index}]" for index in range(len(kernel.types))])
            definitions += [kernel.definition, exported(f"call_{kernel.name}", body)]
        return Library.built_from(definitions)
