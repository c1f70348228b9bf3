"""The checks that operations share. Each error names the function, the argument and its value."""

import functools
import itertools
import math
import threading
from numbers import Integral, Number
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.declaration import KERNEL_DTYPES, Named, Operation, Shape

FLOATS = (*KERNEL_DTYPES, torch.float64)
FLOATS_AND_COMPLEX = (*FLOATS, torch.complex64, torch.complex128)  # as F.rms_norm
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def dtypes_of(
    operation: type[Operation],
    function: str,
    given: Named,
    allowed: tuple[torch.dtype, ...] = FLOATS,
) -> tuple[torch.dtype | None, ...]:
    """Of the operands, once each is found to be a tensor that can take part."""
    dtypes: list[torch.dtype | None] = []
    first = operation.OPERANDS[0].name
    for name, _, optional, _ in operation.OPERANDS:
        if optional and given[name] is None:
            dtypes.append(None)
        else:
            dtypes.append(tensor(function, name, given[name], given[first], allowed, first).dtype)
    return tuple(dtypes)


def tensor(
    function: str,
    name: str,
    value: object,
    input: Tensor,
    allowed: tuple[torch.dtype, ...],
    first: str = "input",
) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name} is {type(value).__name__}, expected a tensor")
    if value.dtype not in allowed:
        raise TypeError(f"{function}: {name} has dtype {value.dtype}, expected {_one_of(allowed)}")
    if value.layout != torch.strided and value.layout != torch.jagged:
        raise TypeError(f"{function}: {name} has layout {value.layout}, expected a dense tensor")
    if value.device != input.device:
        raise ValueError(
            f"{function}: {name} is on {value.device}, expected {input.device}, where {first} is"
        )
    return value


def last_dimension(function: str, shape: Shape, name: str = "input") -> Shape:
    if not shape:
        raise ValueError(f"{function}: {name} has shape (), expected at least one dimension")
    return (shape[-1],)


def parameters(operation: type[Operation], function: str, given: Named, columns: Shape) -> None:
    for name, per, *_ in operation.OPERANDS:
        if per == "column" and given[name] is not None and tuple(given[name].shape) != columns:
            raise ValueError(
                f"{function}: {name} has shape {tuple(given[name].shape)}, expected {columns}"
            )


def spreads(table: Shape, shape: Shape) -> bool:
    """Whether a table's rows broadcast to those of this shape."""
    for size, full in zip(table[-2::-1], shape[-2::-1], strict=False):
        if size != 1 and size != full:
            return False
    return 0 < len(table) <= len(shape)


def out(function: str, value: object, input: Tensor, shape: Shape, dtype: torch.dtype) -> None:
    if value is None:
        return
    allowed = FLOATS_AND_COMPLEX if dtype in FLOATS_AND_COMPLEX else (dtype,)
    value = tensor(function, "out", value, input, allowed)
    if tuple(value.shape) != shape:
        raise ValueError(f"{function}: out has shape {tuple(value.shape)}, expected {shape}")
    if value.dtype != dtype:
        raise TypeError(
            f"{function}: out has dtype {value.dtype}, expected {dtype} (see out_dtype)"
        )


def dtype(function: str, name: str, value: Any, allowed: tuple[torch.dtype, ...]) -> Any:
    if value is not None and value not in allowed:
        raise TypeError(f"{function}: {name} is {value!r}, expected {_one_of(allowed)}")
    return value


def choice(function: str, name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{function}: {name} is {value!r}, expected one of {choices}")
    return str(value)


def activation(function: str, value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value == "silu"):
        raise ValueError(f"{function}: activation is {value!r}, expected None or 'silu'")
    return None if value is None else "silu"


def number(
    function: str, name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> float:
    """Any number that equals a float is accepted as that float, as it is by the cache."""
    if isinstance(value, Tensor):
        real = value.ndim == 0 and not value.requires_grad
    elif isinstance(value, (float, int, torch.SymFloat)):
        real = True
    elif real := isinstance(value, Number) and not value.imag:  # type: ignore[attr-defined]
        value = value.real  # type: ignore[attr-defined]
    if not real:
        raise TypeError(f"{function}: {name} is {value!r}, expected a number")
    found = float(value)
    if not (low <= found <= high and abs(found) < math.inf):
        raise ValueError(
            f"{function}: {name} is {value}, expected a finite number in [{low:g}, {high:g}]"
        )
    return found


def is_integer(value: object) -> bool:
    if isinstance(value, Tensor):  # as torch's own functions take one, and jit.trace hands it over
        return value.numel() == 1 and value.dtype in INTEGERS
    return isinstance(value, (int, Integral, torch.SymInt))


def promoted(a: tuple[torch.dtype, int], b: tuple[torch.dtype, int]) -> tuple[torch.dtype, int]:
    """The dtype and rank of a sum or product. As in torch, a scalar does not widen a tensor."""
    if (a[1] == 0) != (b[1] == 0):
        return a if b[1] == 0 else b
    return torch.promote_types(a[0], b[0]), max(a[1], b[1])


def widened(dtype: torch.dtype, *tensors: Tensor | None) -> torch.dtype:
    for each in tensors:
        dtype = dtype if each is None else torch.promote_types(dtype, each.dtype)
    return dtype


def torch_out_dtype(center: bool, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What torch's function returns. Autocast's lists vary by device and release, so ask it."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return dtype
    if torch.compiler.is_dynamo_compiling():
        return _result_dtype(center, dtype, device)
    return _under_autocast(center, dtype, device, torch.get_autocast_dtype(device.type))


@functools.cache
def autocast_matters() -> bool:
    """Whether it changes the dtype of any norm on the CPU. So far, no release of torch does."""
    cpu, halves = torch.device("cpu"), KERNEL_DTYPES[1:]
    for center, dtype, low in itertools.product((False, True), KERNEL_DTYPES, halves):
        with torch.autocast("cpu", low):
            if _result_dtype(center, dtype, cpu) != dtype:
                return True
    return False


@functools.cache
def _under_autocast(
    center: bool, dtype: torch.dtype, device: torch.device, low: torch.dtype
) -> torch.dtype:
    """Asked in another thread, so that whoever watches this one sees the same cold and warm."""
    found: list[torch.dtype] = []

    def ask() -> None:
        with torch.autocast(device.type, low):
            found.append(_result_dtype(center, dtype, device))

    thread = threading.Thread(target=ask)  # an executor takes no work once the main thread ends
    thread.start()
    thread.join()
    return found[0]


def _result_dtype(center: bool, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    nothing = torch.empty((0, 1), dtype=dtype, device=device)
    return (F.layer_norm(nothing, (1,)) if center else F.rms_norm(nothing, (1,))).dtype


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    return "one of " + ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
