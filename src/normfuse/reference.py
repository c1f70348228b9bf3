"""The operation in plain torch: its definition, the fallback, and its higher derivatives.

    h = alpha * residual + dropout(input + input_bias)
    c = h - mean(h)                      (RMSNorm: c = h)
    n = c / sqrt(mean(c * c) + eps)
    y = n * (weight + weight_offset) + bias

With a gate, either h = input * silu(gate), or y = n * (weight + weight_offset) * f(gate) + bias.
The symbols are those of docs/mathematics.md and of both sets of kernels.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import dropout
from normfuse.ops.declaration import ActivationSpec, Spec

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu_first": F.silu,
    "silu": F.silu,
    "one_plus": lambda gate: 1 + gate,
    "sigmoid": torch.sigmoid,
}


def forward(
    spec: Spec,
    input: Tensor,
    residual: Tensor | None,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    normalize: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return y, and h if it was asked for. Without a seed, dropout is torch's own.

    `normalize` takes h to n where h is only a part of each row.
    """
    if spec.layout == "channels":
        y, _ = forward(spec._replace(layout="rows"), input.mT, None, None, weight, bias, None)
        return y.mT.contiguous(), None
    if spec.layout == "samples":
        weight, bias = (None if each is None else each[:, None] for each in (weight, bias))
    wide = spec.compute_dtype
    h, gate = input.to(wide), None
    if input_bias is not None:
        h = h + input_bias.to(wide)
    h = _dropped(h, spec.dropout_p, seed)
    if residual is not None and spec.adds:
        h = spec.alpha * residual.to(wide) + h
    elif residual is not None:
        gate = _GATES[spec.gate](residual.to(wide))
        if spec.gate == "silu_first":
            h, gate = h * gate, None

    returned = None
    if spec.return_sum:
        returned = h.to(spec.sum_dtype).contiguous()
        h = _rounded(h, spec.sum_dtype)

    y = normalize(h) if normalize else _normalize(spec, h)[0]
    if spec.round_before_weight:
        y = _rounded(y, spec.input_dtype)
    if weight is not None:
        y = y * (weight.to(wide) + spec.weight_offset)
    if gate is not None:
        y = (_rounded(y, spec.input_dtype) if spec.round_before_weight else y) * gate
    if bias is not None:
        y = y + bias.to(wide)
    return y.to(spec.out_dtype).contiguous(), returned


def backward(
    spec: Spec,
    dy: Tensor | None,
    dh: Tensor | None,
    h: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of input, residual, input_bias, weight and bias, themselves differentiable.

    g = dy * (weight + weight_offset)
    dh += (g - mean(g) - n * mean(g * n)) / sqrt(mean(c * c) + eps)     (RMSNorm: no mean(g))
    """
    n, scale = _normalize(spec, h.to(spec.compute_dtype))
    return backward_from(spec, dy, dh, n, scale, weight, seed, needs)


def backward_from(
    spec: Spec,
    dy: Tensor | None,
    dh: Tensor | None,
    n: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The same from n and sqrt(mean(c * c) + eps)."""
    wide = spec.compute_dtype
    dh = torch.zeros_like(n) if dh is None else dh.to(wide)
    dweight = None
    if dy is not None:
        dy = dy.to(wide)
        g = dy if weight is None else dy * (weight.to(wide) + spec.weight_offset)
        dh = dh + ((g - _mean(g) if spec.center else g) - n * _mean(g * n)) / scale
        dweight = dy * (_rounded(n, spec.input_dtype) if spec.round_before_weight else n)
    dinput = dh if seed is None else dh * dropout.factors(seed, n.shape, spec.dropout_p, wide)

    terms = (dinput, spec.alpha * dh, dinput, dweight, dy)
    shapes = [n.shape] * 2 + [n.shape[-1:]] * 3
    return [
        term.sum_to_size(shape).to(dtype) if need and term is not None else None
        for term, shape, dtype, need in zip(terms, shapes, spec.operand_dtypes, needs, strict=True)
    ]


def activate(
    spec: ActivationSpec, input: Tensor, bias: Tensor | None, seed: Tensor | None
) -> Tensor:
    """dropout(f(input + bias)), the other operation that has kernels."""
    z = input.float() if bias is None else input.float() + bias.float()
    if spec.function == "relu":
        z = F.relu(z)
    elif spec.function != "identity":
        z = F.gelu(z, approximate="none" if spec.function == "gelu" else "tanh")
    return _dropped(z, spec.dropout_p, seed).to(spec.dtype)


def activate_backward(
    spec: ActivationSpec, dy: Tensor, input: Tensor | None, bias: Tensor | None, seed: Tensor | None
) -> Tensor:
    """The gradient of input + bias in float32, itself differentiable. Identity needs no input."""
    dz = _dropped(dy.float(), spec.dropout_p, seed)
    if input is None:
        return dz
    z = input.float() if bias is None else input.float() + bias.float()
    if spec.function == "relu":
        return dz * (z > 0)
    approximate = "none" if spec.function == "gelu" else "tanh"
    return cast(Tensor, torch.ops.aten.gelu_backward(dz, z, approximate=approximate))


def _dropped(x: Tensor, p: float, seed: Tensor | None) -> Tensor:
    if seed is not None:
        return x * dropout.factors(seed, x.shape, p, x.dtype)
    return F.dropout(x, p) if p > 0 else x


def _normalize(spec: Spec, h: Tensor) -> tuple[Tensor, Tensor]:
    """Return n and sqrt(mean(c * c) + eps)."""
    c = centered(h)[0] if spec.center else h
    scale = deviation(_mean(c * c), spec.eps)
    return c / scale, scale


def centered(h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return c, and the mean as two terms: c = h - shift - offset."""
    # Measured from the first element, the mean of a constant row is exact. A large mean is rounded
    # all the same, and the second subtraction removes what that leaves behind.
    first = h[..., :1]
    shift = (first + _mean(h - first)).detach()
    offset = _mean(c := h - shift)
    return c - offset, shift, offset


def deviation(variance: Tensor, eps: float) -> Tensor:
    # An infinite variance would give zeros, and hide the overflow.
    return torch.sqrt(variance.masked_fill(variance == math.inf, math.nan) + eps)


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x with the precision of `dtype`. Its gradient passes through unrounded, as in the kernels."""
    if dtype == x.dtype:
        return x
    return x + (x.to(dtype).to(x.dtype) - x).detach()
