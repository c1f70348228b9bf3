"""A norm's result in one byte, with a scale for each row: y is about q * scales.

scales = max(|y|) / limit        q = round(y / scales)
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


class Quantized(NamedTuple):
    """Stands for `out_dtype` among a norm's options. A bare dtype would not ask for the scales."""

    dtype: torch.dtype


def quantize(y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """q, still in y's dtype, and the scales. A row whose scale is zero or not finite has q = 0."""
    limit = LIMITS[dtype]
    peaks = y.abs().amax(-1, keepdim=True) if y.shape[-1] else y.sum(-1, keepdim=True)
    scales = (peaks / limit).float()
    q = torch.where((scales > 0) & (scales < math.inf), y / peaks * limit, 0)
    return q if dtype.is_floating_point else q.round(), scales


def check(function: str, given: Mapping[str, Any]) -> None:
    """Raise for operands whose norm cannot be quantised."""
    for name, tensor in given.items():
        if tensor is None:
            continue
        if tensor.is_complex():
            raise TypeError(f"{function}: {name} has dtype {tensor.dtype}, expected a real one")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{function}: {name} requires a gradient, which a quantised result cannot give; "
                "make the call under torch.no_grad()"
            )
