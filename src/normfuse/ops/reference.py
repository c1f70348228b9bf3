"""An operation in plain torch: its definition, its stand-in and its higher derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops import quantization
from normfuse.ops.declaration import Named, Operation


def forward(operation: Operation, given: Named, results: Sequence[str]) -> list[Tensor]:
    """The named results, from the arranged operands and any seed."""
    found = operation.forward(_as_rows(operation, given))
    if operation.quantizes:
        found["y"], found["scales"] = quantization.quantize(found["y"], operation.out_dtype)
    made = []
    for name in results:
        if name == "stats":
            shape = tuple(given["input"].shape)
            value = operation.stats_of(found["normalized"], shape)  # type: ignore[attr-defined]
        elif name == "scales":
            value = found[name].unflatten(-1, (1,) * len(operation.columns))
        else:
            value = operation.from_rows(found["normalized"].n if name == "n" else found[name])
        value = value.to(operation.dtype(name))
        # A jagged tensor keeps its order of dimensions, as in torch's own functions.
        made.append(
            value if value.is_nested or operation.layout == "strided" else value.contiguous()
        )
    return made


def backward(
    operation: Operation, given: Named, gradients: Sequence[str | None]
) -> list[Tensor | None]:
    """The named gradients, themselves differentiable, from what was saved and the results'."""
    found = operation.backward(_as_rows(operation, given))
    return [
        _summed(operation, name, found[name[1:]]) if name and name[1:] in found else None
        for name in gradients
    ]


def _as_rows(operation: Operation, given: Named) -> dict[str, Any]:
    wide, rows = operation.compute_dtype, dict(given)
    for name, tensor in given.items():
        per = operation.describe(name)[0]
        if tensor is not None and per not in ("row", "group", "call"):
            rows[name] = operation.to_rows(tensor.to(wide), per)
    return rows


def _summed(operation: Operation, name: str, terms: Tensor) -> Tensor:
    per, dtype = operation.describe(name)
    total = operation.from_rows(terms)
    if per == "column":
        count = math.prod(operation.columns)
        total = terms.reshape(terms.numel() // max(count, 1), count).sum(0).view(operation.columns)
    elif per in ("sample", "scalar"):
        total = total.sum_to_size(operation.shape_of(per, tuple(total.shape)))
    return total.to(dtype or torch.float32)
