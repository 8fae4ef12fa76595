"""Builds C++ source into a shared library in the cache, and calls its functions."""

import ctypes
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from rltrain.compile.cache import cache_folder, cache_key, read_checked, write_checked

INCLUDE = "#include <torch/csrc/inductor/cpp_prefix.h>"
# A kernel throws when an index is out of range, and an exception must not cross into Python.
_EXPORT = """extern "C" const char* {name}(char** address) {{
static thread_local std::string message;
try {{
{body}
}} catch (const std::exception& error) {{
return (message = error.what()).c_str();
}}
return nullptr;
}}"""


def exported(name: str, body: str) -> str:
    """Return the source of a function that `Library.function` can call. `body` reads `address[0]` and so on."""
    return _EXPORT.format(name=name, body=body)


class Library:
    def __init__(self, key: str) -> None:
        """Load a cached library. Raise OSError if it is missing or damaged, since loading it then would crash."""
        path = _path(key)
        if read_checked(path) is None:
            raise FileNotFoundError(path)
        self.key = key
        self.code = ctypes.PyDLL(str(path))

    @classmethod
    def built_from(cls, definitions: Sequence[str]) -> "Library":
        source = "\n".join([INCLUDE, "#include <cstring>", "#include <string>", *definitions])
        key = cache_key(source)
        if read_checked(_path(key)) is None:
            write_checked(_path(key), _build(source))
        return cls(key)

    def function(self, name: str) -> Callable[[bytes], None]:
        """Return the named C++ function, which takes the packed addresses of its operands."""
        function = self.code[name]
        function.restype = ctypes.c_char_p

        def call(addresses: bytes) -> None:
            if message := function(addresses):
                raise RuntimeError(message.decode(errors="replace"))

        return call


def _path(key: str) -> Path:
    return cache_folder() / "libraries" / f"{key}.so"


def _build(source: str) -> bytes:
    """Compile `source` in a temporary folder, so that the cache never holds half a library, and return its bytes."""
    from rltrain.compile.torch_internals import CppBuilder, CppTorchDeviceOptions, pick_vec_isa

    # In conda-forge's build, kernels reach the maths library Sleef only through torch's, which the linker would drop.
    flags = ["-Wl,--no-as-needed"] if sys.platform == "linux" else []
    options = CppTorchDeviceOptions(vec_isa=pick_vec_isa(), device_type="cpu", shared=True, extra_flags=flags)
    with tempfile.TemporaryDirectory(prefix="rltrain-") as folder:
        path = Path(folder, "library.cpp")
        path.write_text(source, "utf-8")
        builder = CppBuilder(name="library", sources=str(path), BuildOption=options, output_dir=folder)
        builder.build()
        return Path(builder.get_target_file_path()).read_bytes()
