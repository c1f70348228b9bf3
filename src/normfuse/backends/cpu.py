"""The CPU back end: the compiled library, loaded on first use."""

import functools
import os
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from normfuse.backends.plan import PHASES, ActivationKernel, Plan, UnavailableError
from normfuse.ops import dropout
from normfuse.ops.declaration import ACTIVATIONS, GATES, LAYOUTS, ActivationSpec, Spec

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "baseline")
_NARROW = 16  # such a row would leave half of an AVX-512 step empty, and runs faster on AVX2
_LIBRARY = "libnormfuse_cpu.so"


class Library(NamedTuple):
    module: Any
    isa: str
    narrow_isa: str  # for rows of up to _NARROW columns
    supported: list[str]  # by this processor, best first
    threaded: bool


@functools.cache
def load() -> Library:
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


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        raise UnavailableError(f"tensors are on {device}, expected the CPU")
    library = load()
    return f"{library.isa}, {'OpenMP' if library.threaded else 'single-threaded build'}"


def plan(spec: Spec, device: torch.device, phase: str) -> Plan:
    return CpuPlan(spec, device, phase)


def activation(spec: ActivationSpec, device: torch.device) -> ActivationKernel:
    library = load()
    kernel = library.module.bind_activation(
        *(library.isa, spec.width, str(spec.dtype), ACTIVATIONS.index(spec.function)),
        *(dropout.threshold(spec.dropout_p), dropout.scale(spec.dropout_p)),
    )
    return lambda *tensors: kernel(get_num_threads(), *tensors)


class CpuPlan(Plan):
    def __init__(self, spec: Spec, device: torch.device, phase: str) -> None:
        super().__init__(spec, device, phase)
        # For the shortcut, which allocates the parameters' gradients itself.
        self.parameter_dtypes = (spec.weight_dtype, spec.bias_dtype)
        self.weight_like, self.bias_like = (
            self.floats.new_empty(spec.width, dtype=dtype) for dtype in self.parameter_dtypes
        )
        library = load()
        storage = str(spec.input_dtype) if len(spec.row_dtypes) == 1 else "mixed"
        rounding = str(spec.input_dtype if spec.round_before_weight else torch.float32)
        narrow = spec.width <= _NARROW and spec.layout != "channels"
        isa = library.narrow_isa if narrow else library.isa
        options = (
            *(isa, spec.width, storage, rounding, spec.center, self.keeps_n),
            *(spec.eps, spec.alpha, spec.weight_offset),
            *(dropout.threshold(spec.dropout_p), dropout.scale(spec.dropout_p)),
            *(PHASES.index(phase), LAYOUTS.index(spec.layout), GATES.index(spec.gate)),
        )
        self.forward_kernel = library.module.bind_forward(*options)
        self.backward_kernel = library.module.bind_backward(*options)

    def launch_forward(self, *tensors: Tensor | None) -> None:
        self.forward_kernel(get_num_threads(), *tensors)

    def launch_backward(self, *tensors: Tensor | None) -> None:
        self.backward_kernel(get_num_threads(), *tensors)
