"""Whether a kernel's stride arguments can describe a tensor, and what happens if they cannot."""

from collections.abc import Container

from torch import Tensor

from normfuse.backends.errors import KernelError
from normfuse.backends.rows import row_stride
from normfuse.ops import OPERATIONS

# No kernel writes these. Any other name is taken for a result, so a new one is safe by default.
_ONLY_READ = {"dy", "dh", "saved", "seed", *(name for kind in OPERATIONS for name in kind.names())}
_AXES = {"samples": (1, 0), "groups": (0, 1)}  # of a row, and of a sample


def addressed(
    kernel: str, name: str, tensor: Tensor, layout: str, parameters: Container[str]
) -> tuple[Tensor, dict[str, int]]:
    """The tensor, or a copy if it is only read; and its strides by the kernel's parameters.

    A result is never copied, because the kernel would fill the copy and leave the result unwritten.
    """
    if (steps := _strides(name, tensor, layout, parameters)) is not None:
        return tensor, steps
    if name not in _ONLY_READ:
        raise KernelError(
            f"Triton's {kernel} kernel cannot write {name}, "
            f"which has strides {tensor.stride()} for shape {tuple(tensor.shape)}"
        )
    tensor = tensor.contiguous()
    return tensor, _strides(name, tensor, layout, parameters) or {}


def _strides(
    name: str, tensor: Tensor, layout: str, parameters: Container[str]
) -> dict[str, int] | None:
    broadcasts = f"{name}_0_stride" in parameters
    if not broadcasts and tensor.is_contiguous():
        return {}
    strides = tensor.stride()
    if strides[-1] != 1 and tensor.size(-1) != 1:
        return None
    if broadcasts:
        sizes, steps = (1, 1, 1, *tensor.shape[:-1])[-3:], (0, 0, 0, *strides[:-1])[-3:]
        return {f"{name}_{dim}_stride": steps[dim] if sizes[dim] > 1 else 0 for dim in range(3)}
    if f"{name}_stride" not in parameters or layout == "channels":
        return None
    if layout in _AXES and len(strides) == 3:
        row, sample = _AXES[layout]
        both = {f"{name}_stride": strides[row], f"{name}_batch_stride": strides[sample]}
        return both if f"{name}_batch_stride" in parameters else None
    pitch = row_stride(tensor)
    return None if pitch is None else {f"{name}_stride": pitch}
