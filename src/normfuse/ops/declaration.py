"""What a call asks for: its options as one frozen value, their validation and the dtype rules."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

OPERAND_NAMES = ("input", "residual", "input_bias", "weight", "bias")
Operands = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FLOATS = (*KERNEL_DTYPES, torch.float64)
_FLOATS_AND_COMPLEX = (*_FLOATS, torch.complex64, torch.complex128)  # as F.rms_norm


class Request(NamedTuple):
    """The arguments of a public function other than its tensors, as the caller gave them."""

    name: str
    normalized_shape: Any  # None for the add norms, which use the last dimension
    eps: Any
    weight_offset: Any
    round_before_weight: Any
    out_dtype: Any
    alpha: Any = 1.0
    dropout_p: Any = 0.0
    return_sum: Any = False
    sum_dtype: Any = None
    save_output: Any = False


# How the operands are shaped. This and GATES are in the order of csrc/call.h.
#   rows       input [..., width]              parameters [width]
#   samples    input [samples, rows, width]    parameters [samples, width]
#   groups     input [rows, groups, width]     parameters [groups, width]
#   channels   input [samples, width, rows]    parameters [width]
LAYOUTS = ("rows", "samples", "groups", "channels")
# A gate has the input's shape, and takes the residual's place among the operands. silu_first
# multiplies the input. The others multiply n * weight, and any bias then has the input's shape too.
GATES = ("none", "silu_first", "silu", "one_plus", "sigmoid")


class Spec(NamedTuple):
    """All that defines a call except its data and its row count. An absent operand has no dtype."""

    center: bool
    width: int
    eps: float
    alpha: float
    dropout_p: float
    weight_offset: float
    round_before_weight: bool
    return_sum: bool
    input_dtype: torch.dtype
    residual_dtype: torch.dtype | None
    input_bias_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    sum_dtype: torch.dtype
    out_dtype: torch.dtype
    layout: str = "rows"
    gate: str = "none"
    from_output: bool = False  # backward is given y, and the bias, in place of what forward kept

    @property
    def adds(self) -> bool:
        return self.residual_dtype is not None and self.gate == "none"

    @property
    def row_dtypes(self) -> set[torch.dtype]:
        """The types of the tensors that have the input's shape."""
        shift = None if self.gate == "none" else self.bias_dtype
        every = (self.input_dtype, self.residual_dtype, shift, self.sum_dtype, self.out_dtype)
        return {dtype for dtype in every if dtype is not None}

    @property
    def operand_dtypes(self) -> tuple[torch.dtype | None, ...]:
        """In the order of OPERAND_NAMES, which gradients follow too."""
        return (
            self.input_dtype,
            self.residual_dtype,
            self.input_bias_dtype,
            self.weight_dtype,
            self.bias_dtype,
        )

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Every storage type in the call."""
        every = (*self.operand_dtypes, self.sum_dtype, self.out_dtype)
        return [dtype for dtype in every if dtype is not None]

    @property
    def compute_dtype(self) -> torch.dtype:
        """float32, unless a wider type takes part."""
        widest = torch.float32
        for dtype in self.dtypes:
            widest = torch.promote_types(widest, dtype)
        return widest


ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh")  # in the order of csrc/call.h


class ActivationSpec(NamedTuple):
    """All that defines `dropout(f(input + bias))` except its data and its row count."""

    function: str
    width: int
    dropout_p: float
    dtype: torch.dtype


def resolve(
    request: Request,
    input: Tensor,
    residual: Tensor | None,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
) -> tuple[Spec, int]:
    """Validate a call and fill in its defaults. Also returns how many dimensions it normalises."""
    name = request.name
    center = name.endswith("layer_norm")
    allowed = _FLOATS if center else _FLOATS_AND_COMPLEX
    parameters = {"input_bias": input_bias, "weight": weight, "bias": bias}

    check_tensor(name, "input", input, input, allowed)
    for argument, tensor in (*parameters.items(), ("out", out)):
        if tensor is not None:
            check_tensor(name, argument, tensor, input, allowed)

    shape, natural_dtype = tuple(input.shape), input.dtype
    if name.startswith("add_"):
        residual = check_tensor(name, "residual", residual, input, allowed)
        shape = _broadcast(name, shape, tuple(residual.shape))
        if input.ndim == 0:  # as in torch's addition, a scalar does not widen a tensor
            natural_dtype = residual.dtype
        elif residual.ndim > 0:
            natural_dtype = torch.promote_types(input.dtype, residual.dtype)
        if not shape:
            raise ValueError(f"{name}: input has shape (), expected at least one dimension")
        normalized = shape[-1:]
    else:
        normalized = _normalized_shape(name, request.normalized_shape, shape)

    for argument, tensor in parameters.items():
        if tensor is not None and tuple(tensor.shape) != normalized:
            raise ValueError(
                f"{name}: {argument} has shape {tuple(tensor.shape)}, expected {normalized}"
            )
    for argument, dtype in (("out_dtype", request.out_dtype), ("sum_dtype", request.sum_dtype)):
        if dtype is not None and dtype not in allowed:
            raise TypeError(f"{name}: {argument} is {dtype!r}, expected {_one_of(allowed)}")

    out_dtype = request.out_dtype or torch_out_dtype(center, natural_dtype, input.device)
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"{name}: out has shape {tuple(out.shape)}, expected {shape}")
    if out is not None and out.dtype != out_dtype:
        raise TypeError(f"{name}: out has dtype {out.dtype}, expected {out_dtype} (see out_dtype)")

    eps = request.eps
    if eps is None and not center:
        eps = torch.finfo(torch.promote_types(natural_dtype, torch.float32)).eps

    spec = Spec(
        center=center,
        width=math.prod(normalized),
        eps=_number(name, "eps", eps, low=0.0),
        alpha=_number(name, "alpha", request.alpha),
        dropout_p=_number(name, "dropout_p", request.dropout_p, low=0.0, high=1.0),
        weight_offset=_number(name, "weight_offset", request.weight_offset),
        round_before_weight=bool(request.round_before_weight),
        return_sum=bool(request.return_sum),
        input_dtype=input.dtype,
        residual_dtype=None if residual is None else residual.dtype,
        input_bias_dtype=None if input_bias is None else input_bias.dtype,
        weight_dtype=None if weight is None else weight.dtype,
        bias_dtype=None if bias is None else bias.dtype,
        sum_dtype=request.sum_dtype or natural_dtype,
        out_dtype=out_dtype,
    )
    return spec, len(normalized)


def torch_out_dtype(center: bool, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What torch's function returns. Autocast's lists vary by device and release, so ask it."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return dtype
    nothing = torch.empty((0, 1), dtype=dtype, device=device)
    return (F.layer_norm(nothing, (1,)) if center else F.rms_norm(nothing, (1,))).dtype


def check_tensor(
    name: str,
    argument: str,
    tensor: object,
    input: Tensor,
    allowed: tuple[torch.dtype, ...] = _FLOATS,
) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: {argument} is {type(tensor).__name__}, expected a tensor")
    if tensor.dtype not in allowed:
        raise TypeError(f"{name}: {argument} has dtype {tensor.dtype}, expected {_one_of(allowed)}")
    if tensor.layout != torch.strided and tensor.layout != torch.jagged:
        raise TypeError(f"{name}: {argument} has layout {tensor.layout}, expected a dense tensor")
    if tensor.device != input.device:
        raise ValueError(
            f"{name}: {argument} is on {tensor.device}, expected {input.device}, where input is"
        )
    return tensor


def _one_of(dtypes: tuple[torch.dtype, ...]) -> str:
    return "one of " + ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _normalized_shape(name: str, given: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if not sizes or not all(_is_size(size) for size in sizes):
        found = (
            f"a tensor of shape {tuple(given.shape)}" if isinstance(given, Tensor) else repr(given)
        )
        raise TypeError(f"{name}: normalized_shape is {found}, expected one or more integers")
    if shape[-len(sizes) :] != sizes:
        raise ValueError(
            f"{name}: input has shape {shape}, expected it to end with normalized_shape {sizes}"
        )
    return shape[-len(sizes) :]


def _is_size(size: object) -> bool:
    if isinstance(size, Tensor):  # as jit.trace hands sizes over
        return size.ndim == 0 and not size.is_floating_point()
    return is_integer(size)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt))


def _broadcast(name: str, input: tuple[int, ...], residual: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(len(input), len(residual))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (input, residual)]
    sizes = []
    for ours, theirs in zip(*padded, strict=True):
        if ours != theirs and ours != 1 and theirs != 1:
            raise ValueError(
                f"{name}: residual has shape {residual}, "
                f"expected one that broadcasts with input's {input}"
            )
        sizes.append(theirs if ours == 1 else ours)
    return tuple(sizes)


def _number(
    name: str, argument: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> float:
    constant_tensor = isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad
    if not (constant_tensor or isinstance(value, (float, int, Real, torch.SymFloat))):
        raise TypeError(f"{name}: {argument} is {value!r}, expected a number")
    number = float(value)
    if not (low <= number <= high and abs(number) < math.inf):
        raise ValueError(
            f"{name}: {argument} is {value}, expected a finite number in [{low:g}, {high:g}]"
        )
    return number
