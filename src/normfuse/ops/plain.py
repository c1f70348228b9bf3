"""LayerNorm and RMSNorm over the last dimensions: h = input."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks
from normfuse.ops.declaration import Named, Operand, Operation, Shape
from normfuse.ops.norm import Norm, allowed, regrouped


@dataclass(frozen=True, kw_only=True)
class PlainNorm(Norm):
    NAME = "plain_norm"
    OPERANDS = (
        Operand("input"),
        Operand("weight", "column", optional=True),
        Operand("bias", "column", optional=True),
    )

    class Options(NamedTuple):
        normalized_shape: Any
        center: bool
        eps: Any
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        out_dtype: Any = None
        save_output: Any = False

    saves_stats: bool = True

    # The type of the sizes, because 8.0 equals 8.
    KEY = "type((s[0] if len(s) == 1 else sum(s)) if type(s := {normalized_shape}) is tuple else s)"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "PlainNorm":
        dtypes = checks.dtypes_of(cls, function, given, allowed(options.center))
        input = given["input"]
        columns = _normalized_shape(function, options.normalized_shape, tuple(input.shape))
        checks.parameters(cls, function, given, columns)
        fields = cls.shared_fields(function, options, given, input.dtype)
        checks.out(function, out, input, tuple(input.shape), fields["out_dtype"])
        saved = "y" if cls.saves_output(options, out) else "input"
        return cls(dtypes=dtypes, columns=columns, saved=saved, **fields)

    def forward(self, given: Named) -> dict[str, Any]:
        return self.affine(given["input"], given)

    def backward(self, given: Named) -> dict[str, Tensor]:
        found = self.affine_backward(given)
        return {"input": found.pop("h"), **found}

    @property
    def extras(self) -> tuple[str, ...]:
        return super().extras if self.saves_stats else ()

    @property
    def saves(self) -> tuple[str, ...]:
        return super().saves if self.saves_stats else ("input", "weight")

    def without_stats(self) -> Operation | None:
        offered = type(self) is PlainNorm and self.saved == "input" and self.saves_stats
        return replace(self, saves_stats=False) if offered else None

    def to_rows(self, tensor: Tensor, per: str) -> Tensor:
        count = len(self.columns)
        return tensor if count == 1 else regrouped(tensor, count, math.prod(self.columns))

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows if len(self.columns) == 1 else regrouped(rows, 1, *self.columns)

    def folded(self, per: str, shape: Shape) -> Shape | None:
        if len(self.columns) == 1:
            return None
        return (*self.shape_of(per, shape)[: -len(self.columns)], self.width)


@dataclass(frozen=True, kw_only=True)
class ForkedNorm(PlainNorm):
    """For a backward kernel that adds `dh`, a second gradient of the input. It has no route."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y", "h")

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        return super().describe("input" if name == "h" else name)


def _normalized_shape(function: str, given: Any, shape: Shape) -> Shape:
    sizes = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if not sizes or not all(checks.is_integer(size) for size in sizes):
        found = (
            f"a tensor of shape {tuple(given.shape)}" if isinstance(given, Tensor) else repr(given)
        )
        raise TypeError(f"{function}: normalized_shape is {found}, expected one or more integers")
    if shape[-len(sizes) :] != sizes:
        raise ValueError(
            f"{function}: input has shape {shape}, expected it to end with normalized_shape {sizes}"
        )
    return shape[-len(sizes) :]
