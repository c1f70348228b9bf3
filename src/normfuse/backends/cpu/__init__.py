"""The CPU back end: C++ kernels, which take their tensors and options by name."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from normfuse.backends.cpu import library
from normfuse.backends.errors import UnavailableError
from normfuse.ops import dropout
from normfuse.ops.declaration import Launcher, Operation
from normfuse.ops.norm import Norm

_NARROW = 16  # such a row would leave half of an AVX-512 step empty, and runs faster on AVX2
_FEWEST_TRANSPOSED = 1 << 15  # elements, from which that pays for its Python


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        raise UnavailableError(f"tensors are on {device}, expected the CPU")
    loaded = library.load()
    return f"{loaded.isa}, {'OpenMP' if loaded.threaded else 'single-threaded build'}"


def bind(
    operation: Operation, direction: str, names: Sequence[str | None], device: torch.device
) -> Launcher:
    return _kernel(operation, direction, names)


def recoverable(operation: Norm) -> Launcher:
    """Takes the weight and the bias, and says whether `save_output` can work from y."""
    least, ratio = operation.limits
    names = [name if operation.dtype(name) else None for name in ("weight", "bias")]
    kernel, flat = _kernel(operation, "recoverable", names, least=least, ratio=ratio), operation
    if len(operation.columns) == 1:
        return kernel
    return lambda *both: kernel(*[t if t is None else flat.to_rows(t, "column") for t in both])


def contiguous(tensor: Tensor) -> Tensor:
    """`tensor.contiguous()`, and quicker where the last dimension comes second in memory."""
    is_large = tensor.ndim > 2 and tensor.numel() >= _FEWEST_TRANSPOSED and tensor.is_cpu
    if not is_large or tensor.is_contiguous() or not (x := tensor.movedim(-1, 1)).is_contiguous():
        return tensor.contiguous()
    loaded, (samples, width) = library.load(), x.shape[:2]
    y = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    options = "isa", loaded.isa, "width", width, "storage", str(y.dtype)
    transpose = loaded.module.bind_transpose("input,y,threads", *options)
    transpose(x.view(samples, width, -1), y.view(samples, -1, width), torch.get_num_threads())
    return y


def _kernel(
    operation: Operation, part: str, names: Sequence[str | None], **more: float
) -> Launcher:
    loaded, types = library.load(), operation.element_dtypes
    narrow = operation.width <= _NARROW and not operation.layout.startswith("channels")
    rounds = isinstance(operation, Norm) and operation.round_before_weight
    fields = {f.name: getattr(operation, f.name) for f in dataclasses.fields(operation)}
    options = {
        **{name: value for name, value in fields.items() if type(value) in (bool, int, float, str)},
        "normalizes": isinstance(operation, Norm),
        "isa": loaded.narrow_isa if narrow else loaded.isa,
        "width": operation.width,
        "storage": str(*types) if len(types) == 1 else "mixed",
        "rounding": str(operation.dtype("input") if rounds else torch.float32),
        "quantization": str(operation.out_dtype) if operation.quantizes else "none",
        "threshold": dropout.threshold(operation.dropout_p),
        "keep_scale": dropout.keep_scale(operation.dropout_p),
        **more,
    }
    binder: Callable[..., Launcher] = getattr(loaded.module, f"bind_{operation.KERNEL}_{part}")
    return binder(",".join(name or "-" for name in names), *(x for o in options.items() for x in o))
