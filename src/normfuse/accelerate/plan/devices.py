"""Where the kernels work. Anywhere else stock runs, because the reference is slower than stock."""

import torch
from torch import Tensor

from normfuse import backends
from normfuse.accelerate.probe import probing
from normfuse.backends import NATIVE, forced
from normfuse.backends.errors import UnavailableError
from normfuse.ops.declaration import KERNEL_DTYPES

# A verdict never changes, or a checkpoint's recomputation would save other tensors than its
# forward did. So a kernel that fails later gets the reference, which saves what the kernel would.
_obstacles: dict[torch.device, str] = {}


def has_kernels(x: Tensor) -> bool:
    if x.dtype not in KERNEL_DTYPES:
        return False
    return _obstacles.get(device := x.device) == "" or not obstacle(device)


def lacks_kernels(x: object) -> bool:
    """Whether x is a floating-point tensor that no kernel takes."""
    return type(x) is Tensor and x.is_floating_point() and not has_kernels(x)


def on_gpu(x: Tensor) -> bool:
    """Whether a GPU's rules apply. They do for the CPU's tensors too, if those go to Triton."""
    return not x.is_cpu or (forced.name or NATIVE["cpu"]) == "triton"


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
        if probing.is_capturing():  # which a trial launch would spoil
            return ""
        failure = probing.isolated(lambda: _failure_of_a_trial(device))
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
