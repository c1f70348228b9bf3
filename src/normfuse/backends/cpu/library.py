"""The compiled library, loaded on first use."""

import functools
import os
from importlib import resources
from typing import Any, NamedTuple

from normfuse.backends.errors import UnavailableError

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "baseline")
_LIBRARY = "libnormfuse_cpu.so"  # on macOS too
HOW_TO_BUILD = (
    "To get the CPU kernels, install a C++20 compiler: `apt install g++` on Debian and Ubuntu, or "
    "`xcode-select --install` on macOS. Then install normfuse again, from the same folder or URL: "
    "`pip install --force-reinstall --no-deps --no-cache-dir SOURCE`. The GPU kernels need neither."
)
HOW_TO_GET_AVX512 = (
    "This processor has AVX-512, and normfuse was built on one without it, so its AVX2 kernels "
    "run. For the faster ones, install it again here, or build it with "
    "`-C cmake.define.NORMFUSE_PORTABLE=ON`."
)


class Library(NamedTuple):
    module: Any
    isa: str
    narrow_isa: str  # for the narrowest rows
    supported: list[str]  # by this processor, best first
    threaded: bool


def is_installed() -> bool:
    """An install that finds no compiler leaves the library out."""
    return (resources.files("normfuse") / _LIBRARY).is_file()


@functools.cache
def load() -> Library:
    if not is_installed():
        raise UnavailableError(
            f"this install has no CPU kernels ({_LIBRARY}); `normfuse info` tells how to get them"
        )
    try:
        import tvm_ffi

        module = tvm_ffi.load_module(str(resources.files("normfuse") / _LIBRARY))
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(f"the compiled library did not load ({error})") from error
    supported = str(module.instruction_sets()).split()
    chosen = os.environ.get("NORMFUSE_CPU_ISA")
    isa = chosen or supported[0]
    if isa not in supported:
        raise UnavailableError(f"NORMFUSE_CPU_ISA is {isa!r}, expected one of {supported}")
    narrow_isa = "avx2" if isa == "avx512" and not chosen else isa
    return Library(module, isa, narrow_isa, supported, module.threaded())
