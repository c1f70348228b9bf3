"""Where the kernels work. Anywhere else stock runs, because the reference is slower than stock."""

import torch
from torch import Tensor

from normfuse import backends
from normfuse.accelerate.probe import running
from normfuse.backends import NATIVE, forced
from normfuse.backends.errors import UnavailableError
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime.private.calls import any_autocast

# A verdict never changes, or a checkpoint's recomputation would save other tensors than its
# forward did. So a kernel that fails later gets the reference, which saves what the kernel would.
_obstacles: dict[torch.device, str] = {}


def is_supported(x: object) -> bool:
    """Whether it is an ordinary tensor, of a dtype and on a device that have kernels."""
    if type(x) is not Tensor or x.dtype not in KERNEL_DTYPES or x.layout is not torch.strided:
        return False
    if x.is_nested or x.is_neg() or not x.ndim:
        return False
    return _obstacles.get(device := x.device) == "" or not obstacle(device)


def on_gpu(device: torch.device) -> bool:
    """Whether a GPU's rules apply. They do for the CPU too, if its tensors go to Triton."""
    return device.type != "cpu" or (forced.name or NATIVE.get("cpu")) == "triton"


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if any_autocast() and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def in_order(tensor: Tensor) -> bool:
    """Whether torch's elementwise operators give a contiguous result for it, as the kernels do."""
    if tensor.is_contiguous():
        return True
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return 0 not in strides and strides == sorted(strides, reverse=True)


def obstacle(device: torch.device) -> str:
    """Why no kernel runs on the device, or ""."""
    if (name := NATIVE.get(device.type)) is None:
        return f"normfuse has no kernels for {device.type}"
    if forced.name is not None:  # that back end serves the call, or raises
        return ""
    if (found := _obstacles.get(device)) is not None:
        return found
    failure = backends.why_unavailable(name, device)
    if failure is None and name == "triton":
        if running.is_capturing():  # which a trial launch would spoil
            return ""
        failure = running.isolated(lambda: _failure_of_a_trial(device))
    return _obstacles.setdefault(device, f"no kernel runs on {device}: {failure}" * bool(failure))


def _failure_of_a_trial(device: torch.device) -> str:
    """Triton can see a GPU that it cannot compile for, or lack a C compiler for its launcher."""
    try:
        backends.module("triton").try_out(device)
    except UnavailableError as error:
        return str(error)
    except RuntimeError:  # such as a lack of memory, which says nothing of the kernels
        pass
    return ""
