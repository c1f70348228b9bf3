"""The GPU back end. Triton is imported on first use."""

import torch

from normfuse.backends.plan import ActivationKernel, Plan, UnavailableError
from normfuse.ops.declaration import ActivationSpec, Spec

_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = 80  # the oldest compute capability that Triton supports


def describe(device: torch.device) -> str:
    try:
        import triton
    except ImportError as error:
        raise UnavailableError(f"Triton cannot be imported ({error})") from error
    version = triton.__version__
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TRITON:
        raise UnavailableError(f"Triton is {version}, expected 3.6 or later")
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return f"Triton {version}, interpreted"
    if device.type != "cuda":
        raise UnavailableError(f"tensors are on {device}, expected a GPU or TRITON_INTERPRET=1")
    try:
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
    except Exception as error:  # the driver builds a C module, which fails in many ways
        raise UnavailableError(f"Triton cannot drive this GPU ({error})") from error
    if target.backend == "cuda" and target.arch < _OLDEST_NVIDIA:
        raise UnavailableError(f"the GPU is sm_{target.arch}, and Triton needs sm_80 or later")
    return f"Triton {version}, {'sm_' if target.backend == 'cuda' else ''}{target.arch}"


def plan(spec: Spec, device: torch.device, phase: str) -> Plan:
    from normfuse.backends.triton.launch import TritonPlan
    from normfuse.backends.triton.tuning import Gpu

    return TritonPlan(spec, device, phase, Gpu.of(device))


def activation(spec: ActivationSpec, device: torch.device) -> ActivationKernel:
    from normfuse.backends.triton.launch import TritonActivation
    from normfuse.backends.triton.tuning import Gpu

    return TritonActivation(spec, device, Gpu.of(device))
