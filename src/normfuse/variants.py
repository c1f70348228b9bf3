"""The channel, gated and adaptive norms, as layouts and gates of the one operation."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from normfuse import dispatch, shaped
from normfuse.ops.declaration import Request, Spec, check_tensor, is_integer, resolve
from normfuse.shaped import Route


def channel_layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int = 1,
) -> Tensor:
    """LayerNorm over one inner dimension, as in ConvNeXt. It keeps the input's memory format."""
    if _traced(input, weight, bias):
        return _record("channel_layer_norm", locals())
    return channel_norm(_request("channel_layer_norm", eps), input, weight, bias, dim)


def channel_rms_norm(
    input: Tensor, weight: Tensor | None = None, eps: float | None = None, *, dim: int = 1
) -> Tensor:
    """RMSNorm over one inner dimension. It keeps the input's memory format."""
    if _traced(input, weight):
        return _record("channel_rms_norm", locals())
    return channel_norm(_request("channel_rms_norm", eps), input, weight, None, dim)


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    """`rms_norm(input) * weight * silu(gate)` over the last dimension, in the input's dtype.

    Args:
        gate: Has the input's shape.
        gate_first: Normalise `input * silu(gate)` instead, as Mamba 2 does.
        group_size: Normalise each run of this many columns on its own.
    """
    if _traced(input, gate, weight):
        return _record("gated_rms_norm", locals())
    kind = "silu_first" if gate_first else "silu"
    return gated_norm(_request("gated_rms_norm", eps), input, gate, weight, kind, group_size)


def adaptive_layer_norm(
    input: Tensor, scale: Tensor, shift: Tensor | None, eps: float = 1e-5, *, sigmoid: bool = False
) -> Tensor:
    """`n * (1 + scale) + shift`, where n is the input normalised over its last dimension.

    Args:
        scale, shift: Broadcast to the input as in torch: [batch, 1, width] for each sample of
            [batch, tokens, width], or the input's shape for each row.
        sigmoid: `n * sigmoid(scale) + shift` instead, as in Protenix.
    """
    if _traced(input, scale, shift):
        return _record("adaptive_layer_norm", locals())
    return _adaptive_norm(_request("adaptive_layer_norm", eps), input, scale, shift, sigmoid)


def adaptive_rms_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    eps: float | None = None,
    *,
    sigmoid: bool = False,
) -> Tensor:
    """`adaptive_layer_norm` without subtracting the mean."""
    if _traced(input, scale, shift):
        return _record("adaptive_rms_norm", locals())
    return _adaptive_norm(_request("adaptive_rms_norm", eps), input, scale, shift, sigmoid)


def channel_norm(
    request: Request, input: Tensor, weight: Tensor | None, bias: Tensor | None, dim: int
) -> Tensor:
    route = shaped.route(_channels, request, (input, None, weight, bias), dim)
    if input.stride(dim) == 1 or route.input[2] == 1:  # channels-last is rows already
        request = request._replace(normalized_shape=route.spec.width)
        y: Tensor = dispatch.norm(request, input.movedim(dim, -1), None, None, weight, bias, None)
        return y.movedim(-1, dim)
    return shaped.norm(route, input, None, weight, bias)


def gated_norm(
    request: Request, input: Tensor, gate: Tensor, weight: Tensor | None, kind: str, size: Any
) -> Tensor:
    operands = (input, gate, weight, None)
    return shaped.norm(shaped.route(_gated, request, operands, kind, size), *operands)


def _adaptive_norm(
    request: Request, input: Tensor, scale: Tensor, shift: Tensor | None, sigmoid: bool
) -> Tensor:
    route = shaped.route(_adaptive, request, (input, scale, None, shift), bool(sigmoid))
    if route.spec.gate != "none":
        return shaped.norm(route, input, scale, None, shift)
    if sigmoid:  # of a few rows
        scale = scale.to(torch.promote_types(scale.dtype, torch.float32)).sigmoid()
    return shaped.norm(route, input, None, scale, shift)


# ---- Validation. Each of these takes the operands in the order input, gate, weight, bias.


def _channels(request: Request, operands: Any, dim: int) -> Route:
    input, _, weight, bias = operands
    name, rank = request.name, check_tensor(request.name, "input", input, input).ndim
    if not is_integer(dim):
        raise TypeError(f"{name}: dim is {dim!r}, expected an integer")
    if not -rank <= dim < rank:
        raise ValueError(f"{name}: dim is {dim}, expected a dimension of {tuple(input.shape)}")
    spec = _spec(request, input.movedim(dim, -1), weight, bias)._replace(layout="channels")
    dim %= rank
    return Route(spec, (_count(input.shape[:dim]), spec.width, _count(input.shape[dim + 1 :])))


def _gated(request: Request, operands: Any, kind: str, size: Any) -> Route:
    input, gate, weight, _ = operands
    name, spec = request.name, _spec(request, input, weight, None)
    if check_tensor(name, "gate", gate, input).shape != input.shape:
        raise ValueError(
            f"{name}: gate has shape {tuple(gate.shape)}, expected input's {tuple(input.shape)}"
        )
    if size is not None and not is_integer(size):
        raise TypeError(f"{name}: group_size is {size!r}, expected an integer or None")
    spec = spec._replace(gate=kind, residual_dtype=gate.dtype)
    if size is None or size == spec.width:
        return Route(spec)
    if size <= 0 or spec.width % size:
        raise ValueError(f"{name}: group_size is {size}, expected a divisor of {spec.width}")
    shape = (_count(input.shape[:-1]), spec.width // size, size)
    return Route(spec._replace(layout="groups", width=size), shape, shape[1:])


def _adaptive(request: Request, operands: Any, sigmoid: bool) -> Route:
    input, scale, _, shift = operands
    spec = _spec(request, input, None, None)
    out_dtype, varies = spec.out_dtype, [False] * (input.ndim - 1)
    for argument, tensor in {"scale": scale, "shift": shift}.items():
        if tensor is not None or argument == "scale":
            tensor = check_tensor(request.name, argument, tensor, input)
            own = _varying(request.name, argument, tensor, input)
            varies = [a or b for a, b in zip(varies, own, strict=True)]
            out_dtype = torch.promote_types(out_dtype, tensor.dtype)
    spec = spec._replace(out_dtype=out_dtype, bias_dtype=None if shift is None else shift.dtype)

    # The dimensions along which they vary, and the others, must each lie together to be flattened.
    sizes = list(zip(varies, input.shape, strict=False))
    flags = [flag for flag, size in sizes if size != 1]  # torch 2.11 cannot trace a generator here
    runs = [flag for flag, _ in itertools.groupby(flags)]
    if False not in runs or len(runs) > 2:
        spec = spec._replace(gate="sigmoid" if sigmoid else "one_plus", residual_dtype=scale.dtype)
        return Route(spec, spread=input.shape)

    common = (*(size if flag else 1 for flag, size in sizes), spec.width)
    samples, rows = _count(common[:-1]), _count([size for flag, size in sizes if not flag])
    layout, extent = ("groups", (rows, samples)) if runs[-1] else ("samples", (samples, rows))
    dtype = torch.promote_types(scale.dtype, torch.float32) if sigmoid else scale.dtype
    spec = spec._replace(layout=layout, weight_offset=0.0 if sigmoid else 1.0, weight_dtype=dtype)
    return Route(spec, (*extent, spec.width), (samples, spec.width), common)


def _varying(name: str, argument: str, tensor: Tensor, input: Tensor) -> list[bool]:
    """Whether the tensor varies along each of the input's dimensions but the last."""
    sizes = (1,) * (input.ndim - tensor.ndim) + tuple(tensor.shape)
    fits = len(sizes) == input.ndim and sizes[-1] == input.shape[-1]
    if not fits or any(a != 1 and a != b for a, b in zip(sizes, input.shape, strict=True)):
        raise ValueError(
            f"{name}: {argument} has shape {tuple(tensor.shape)}, expected rows of "
            f"{input.shape[-1]} that broadcast to input's {tuple(input.shape)}"
        )
    return [bool(size != 1) for size in sizes[:-1]]


def _request(name: str, eps: float | None) -> Request:
    return Request(name, None, eps, 0.0, False, None)


def _spec(request: Request, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Spec:
    """Of the plain norm over the last dimension, validated."""
    if check_tensor(request.name, "input", input, input).ndim == 0:
        raise ValueError(f"{request.name}: input has shape (), expected at least one dimension")
    request = request._replace(normalized_shape=input.shape[-1])
    return resolve(request, input, None, None, weight, bias, None)[0]


def _count(sizes: Any) -> Any:
    return math.prod(list(sizes))


def _record(name: str, arguments: dict[str, Any]) -> Tensor:
    proxy: Tensor = dispatch.record(name, arguments)
    return proxy


def _traced(*tensors: object) -> bool:
    return any(isinstance(tensor, Proxy) for tensor in tensors)
