"""The GPU back end. Triton is imported on first use."""

import importlib
from collections.abc import Sequence

import torch

from normfuse.backends.errors import UnavailableError
from normfuse.backends.triton.gpu import Gpu, release
from normfuse.ops.declaration import Launcher, Operation
from normfuse.ops.glu import Glu

_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = 75  # the oldest compute capability for which the kernels have been checked


def describe(device: torch.device) -> str:
    try:
        import triton
    except ImportError as error:
        raise UnavailableError(f"Triton cannot be imported ({error})") from error
    version = triton.__version__
    if release() < _OLDEST_TRITON:
        raise UnavailableError(f"Triton is {version}, expected 3.6 or later")
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return f"Triton {version}, interpreted"
    elsewhere = UnavailableError(f"tensors are on {device}, expected a GPU or TRITON_INTERPRET=1")
    try:
        gpu = Gpu.of(device)
    except Exception as error:  # the driver builds a C module, which fails in many ways
        if device.type != "cuda":
            raise elsewhere from None
        raise UnavailableError(f"Triton cannot drive this GPU ({error})") from error
    if device.type != gpu.driver.get_active_torch_device().type:
        raise elsewhere
    if gpu.nvidia and int(gpu.architecture.removeprefix("sm_")) < _OLDEST_NVIDIA:
        raise UnavailableError(f"the GPU is {gpu.architecture}, expected sm_75 or later")
    return f"Triton {version}, {gpu.architecture}"


def bind(
    operation: Operation, direction: str, names: Sequence[str | None], device: torch.device
) -> Launcher:
    binders = importlib.import_module(f"{__name__}.binders")
    launch: Launcher = binders.bind(operation, direction, names, Gpu.of(device), device)
    return launch


def try_out(device: torch.device) -> None:
    """Compile, load and launch the smallest kernel. Raises UnavailableError if that fails."""
    if Gpu.of(device).driver is not None:  # the interpreter compiles nothing
        x = torch.zeros(8, dtype=torch.float32, device=device)
        operation = Glu(dtypes=(x.dtype,) * 2, columns=(8,), out_dtype=x.dtype, function="silu")
        bind(operation, "forward", ("gate", "up", "y"), device)(x, x, x)
