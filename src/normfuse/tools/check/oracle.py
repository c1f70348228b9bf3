"""The formula in float64, and how far from it a result may be.

It shares only the dropout mask with the library, so that it can judge the reference too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import dropout

FLOAT32_ERROR = 1e-6
OUTPUT_ROUNDINGS = 1.25
GRADIENT_ROUNDINGS = 2.0
QUANTIZED_ROUNDINGS = 1.01
_FEW_ELEMENTS = 128


def excesses(
    function: Callable[..., Any], arguments: Mapping[str, Any], grads: Sequence[Tensor | None] = ()
) -> dict[str, float]:
    """Call one of the table's functions; give each result's error as a share of what is allowed.

    `grads` are the incoming gradients of y and h. The keys are "y", "h", and the names of the
    arguments that require a gradient. A quantised y has "scales" too.
    """
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    tensors.pop("target", None)
    first = tensors.get("input", tensors.get("gate"))
    assert first is not None
    device = first.device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed = dropout.draw_seed(device)
    result = function(**arguments)
    outputs = result if isinstance(result, tuple) else (result,)
    quantized = outputs[:2] if outputs[0].itemsize == 1 else None
    if quantized:
        outputs = outputs[1:]  # the scales hold y's place

    wide = {
        name: t.detach().double().requires_grad_(t.requires_grad) for name, t in tensors.items()
    }
    center = function.__name__.endswith("layer_norm")
    given = {**arguments, **wide}
    if function.__name__ == "packed_glu":
        halves = ("gate", "up") if given.get("gate_first", True) else ("up", "gate")
        given |= zip(halves, given["input"].chunk(2, -1), strict=True)
    if "up" in given:
        exact: Sequence[Tensor] = [_curve(given["gate"], given) * given["up"]]
    elif function.__name__ == "activation":
        exact = [_dropped(_curve(given["input"] + given.get("bias", 0.0), given), given, seed)]
    elif function.__name__ == "clamped_glu":
        exact = [_clamped(given)]
    elif function.__name__ == "scaled_add":
        exact = [given["residual"] + given["scale"] * (given["input"] + given.get("bias", 0.0))]
    elif "target" in given:
        exact = [_cross_entropy(given, first.dtype)]
    elif "num_groups" in given:
        exact = [_grouped(given)]
    elif function.__name__ == "rotary":
        exact = [given["input"]]
    else:
        exact = _formula(center, given, first.dtype, seed, outputs[1:])
    if "cos" in given:
        exact = [_rotated(exact[0], given)]
    coarsest = max((t.dtype for t in (*tensors.values(), *outputs)), key=_spacing)
    rounds = bool(arguments.get("round_before_weight"))
    shares = {
        name: excess(got, want, coarsest, OUTPUT_ROUNDINGS, rounds)
        for name, got, want in zip("yh", outputs, exact, strict=False)
    }
    if function.__name__ == "cross_entropy":  # it is float32 whatever the logits are
        shares["y"] = excess(outputs[0], exact[0], torch.float32, OUTPUT_ROUNDINGS)
    # A head's logits and their gradient are rounded on the way, as in stock torch.
    rounds = rounds or function.__name__ == "linear_cross_entropy"

    if quantized:
        shares |= _quantized_excesses(quantized[0], quantized[1], exact[0])

    names = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if names and grads:
        ours = _gradients(outputs, grads, [tensors[name] for name in names])
        theirs = _gradients(exact, grads, [wide[name] for name in names])
        for name, got, want in zip(names, ours, theirs, strict=True):
            shares[name] = excess(got, want, coarsest, GRADIENT_ROUNDINGS, rounds)
    return shares


def excess(
    got: Tensor, exact: Tensor, dtype: torch.dtype, roundings: float, prerounded: bool = False
) -> float:
    """Relative L2 error over the error allowed to a call whose coarsest type is `dtype`."""
    got, exact = got.detach(), exact.detach()
    if got.shape != exact.shape:
        return math.inf
    error, size = _norm(got - exact), _norm(exact)
    allowed = FLOAT32_ERROR * size
    if dtype.itemsize == 2:
        rounding = _norm(exact.to(dtype) - exact)
        if exact.numel() < _FEW_ELEMENTS:  # a few values may round luckily: take the worst case
            rounding = size * _spacing(dtype) / 2
        elif prerounded:  # these may round for free: take the typical case
            rounding = max(rounding, size * _spacing(dtype) / math.sqrt(12))
        allowed = max(allowed, roundings * rounding)
    if error == 0:
        return 0.0
    return error / allowed if allowed > 0 and math.isfinite(error) else math.inf


def _quantized_excesses(q: Tensor, scales: Tensor, y: Tensor) -> dict[str, float]:
    """The scales are as accurate as a float32 result, and q is as near as its type can be."""
    limit = 448 if q.is_floating_point() else 127
    if q.shape != y.shape or scales.ndim != y.ndim:
        return {"y": math.inf}
    row = [dim for dim in range(y.ndim) if scales.shape[dim] == 1]
    exact_scales = y.abs().amax(row, keepdim=True) / limit
    nearest = (
        (y / exact_scales).to(q.dtype) if q.is_floating_point() else (y / exact_scales).round()
    )
    error, least = _norm(q.double() * scales - y), _norm(nearest.double() * exact_scales - y)
    allowed = QUANTIZED_ROUNDINGS * least + FLOAT32_ERROR * _norm(y)
    return {
        "y": 0.0 if error == 0 else error / allowed if math.isfinite(error) else math.inf,
        "scales": excess(scales, exact_scales, torch.float32, OUTPUT_ROUNDINGS),
    }


def _formula(
    center: bool,
    given: Mapping[str, Any],
    input_dtype: torch.dtype,
    seed: Tensor,
    returned_sum: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    h = given["input"] + given.get("input_bias", 0.0)
    if "dim" in given:
        rows = {**given, "input": h.movedim(given["dim"], -1)}
        dim = rows.pop("dim")
        return _formula(center, rows, input_dtype, seed, ())[0].movedim(-1, dim), h
    gate = _curve(given["gate"], given) if "gate" in given else 1.0
    if given.get("gate_first"):
        h, gate = h * gate, 1.0
    h = _dropped(h, given, seed) * given.get("input_scale", 1.0)
    exact_sum = h = given.get("alpha", 1.0) * given.get("residual", 0.0) + h
    if returned_sum:
        h = h + (returned_sum[0] - h).detach()

    dims = tuple(range(-len(given.get("normalized_shape", [0])), 0))
    eps = given.get("eps", 1e-5 if center else _spacing(torch.float32))
    c = h - h.mean(dims, keepdim=True) if center else h
    c = c.unflatten(-1, (-1, given["group_size"])) if given.get("group_size") else c
    y = (c / (c.square().mean(dims, keepdim=True) + eps).sqrt()).reshape(h.shape)
    if given.get("round_before_weight"):
        y = y + (y.to(input_dtype) - y).detach()
    if "weight" in given:
        y = y * (given["weight"] + given.get("weight_offset", 0.0))
    if given.get("round_before_weight") and isinstance(gate, Tensor):  # it comes after the norm
        y = y + (y.to(input_dtype) - y).detach()
    if "scale" in given:
        y = y * (given["scale"].sigmoid() if given.get("sigmoid") else 1 + given["scale"])
    shift = given.get("bias", given.get("shift"))
    return y * gate + (0.0 if shift is None else shift), exact_sum


def _grouped(given: Mapping[str, Any]) -> Tensor:
    x = given["input"].unflatten(1, (given["num_groups"], -1))
    dims = tuple(range(2, x.ndim))
    c = x - x.mean(dims, keepdim=True)
    n = c / (c.square().mean(dims, keepdim=True) + given.get("eps", 1e-5)).sqrt()
    z = n.flatten(1, 2).movedim(1, -1) * given.get("weight", 1.0) + given.get("bias", 0.0)
    y: Tensor = z * z.sigmoid() if given.get("activation") else z
    return y.movedim(-1, 1)


def _cross_entropy(given: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    z = given["input"]
    if "weight" in given:
        z = z @ given["weight"].T + given.get("bias", 0.0)
        z = z + (z.to(dtype) - z).detach() if dtype.itemsize == 2 else z
    z, cap, target = z * given.get("scale", 1.0), given.get("softcap"), given["target"]
    z = cap * (z / cap).tanh() if cap else z
    names = {"ignore_index", "reduction", "label_smoothing"} & given.keys()
    y = F.cross_entropy(
        z.reshape(-1, z.shape[-1]), target.flatten(), **{n: given[n] for n in names}
    )
    return y.view(target.shape) if y.ndim else y


def _dropped(x: Tensor, given: Mapping[str, Any], seed: Tensor) -> Tensor:
    p = given.get("dropout_p")
    return x * dropout.factors(seed, x.shape, p, torch.float64) if p else x


def _curve(z: Tensor, given: Mapping[str, Any]) -> Any:
    function = given.get("function", "silu")
    if function in ("identity", "relu"):
        return z if function == "identity" else z * (z > 0)
    if function == "gelu":
        return z * torch.special.erfc(-z / math.sqrt(2)) / 2
    t = math.sqrt(8 / math.pi) * (z + 0.044715 * z**3) if function == "gelu_tanh" else z
    t = 1.702 * z if function == "quick_gelu" else t
    return (1.0 if function == "sigmoid" else z) * t.sigmoid()


def _clamped(given: Mapping[str, Any]) -> Any:
    x, limit, inside = given["input"], given["limit"], torch.le if given["closed"] else torch.lt
    gate, up = x.unflatten(-1, (-1, 2)).unbind(-1) if given["interleaved"] else x.chunk(2, -1)
    gate = gate.where(inside(gate, limit), limit)
    up = up.where(inside(up.abs(), limit), limit * up.detach().sign())
    return gate * (given["rate"] * gate).sigmoid() * (up + given["offset"])


def _rotated(z: Tensor, given: Mapping[str, Any]) -> Tensor:
    count = given["cos"].shape[-1]
    column, step = (
        torch.arange(count, device=z.device),
        1 if given.get("interleaved") else count // 2,
    )
    first = column // step % 2 == 0  # of its pair
    turned = z[..., torch.where(first, column + step, column - step)] * torch.where(first, -1, 1)
    return torch.cat([z[..., :count] * given["cos"] + turned * given["sin"], z[..., count:]], -1)


def _gradients(
    outputs: Sequence[Tensor], grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    used = [
        (output, grad.to(output.dtype))
        for output, grad in zip(outputs, grads, strict=False)
        if grad is not None and output.requires_grad
    ]
    if not used:
        return [torch.zeros_like(tensor) for tensor in inputs]
    roots, incoming = zip(*used, strict=True)
    return torch.autograd.grad(roots, inputs, incoming, materialize_grads=True)


def _spacing(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
