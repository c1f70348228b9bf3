"""An addition with a factor on its branch, and no norm: y = residual + scale * (input + bias)."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, modulation
from normfuse.ops.declaration import Named, Operand, Operands, Shape
from normfuse.ops.norm import plus


def layout_for(scale: Shape, shape: Shape) -> tuple[str, int] | None:
    """The layout and its split, if a scale that broadcasts has one row, or one for each sample."""
    sizes = (1,) * (len(shape) - len(scale)) + tuple(scale)
    if sizes[-1] != shape[-1]:
        return None
    if all(size == 1 for size in sizes[:-1]):
        return "rows", 0
    found = modulation.layout_for([sizes], shape)
    return None if found[0] == "rows" else found


@dataclass(frozen=True, kw_only=True)
class ScaledAdd(modulation.BySample):
    NAME = KERNEL = "scaled_add"
    OPERANDS = (
        Operand("input"),
        Operand("residual"),
        Operand("bias", "column", optional=True),
        Operand("scale", broadcasts=True),
    )
    KEY = "(input.shape, scale.shape, scale.requires_grad)"

    class Options(NamedTuple):
        out_dtype: Any = None

    saves_input: bool  # which only the scale's gradient needs

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "ScaledAdd":
        dtypes, scale = checks.dtypes_of(cls, function, given), given["scale"]
        shape, residual = tuple(given["input"].shape), tuple(given["residual"].shape)
        columns = checks.last_dimension(function, shape)
        checks.parameters(cls, function, given, columns)
        if residual != shape:
            raise ValueError(f"{function}: residual has shape {residual}, expected input's {shape}")
        sizes = modulation.padded(function, "scale", tuple(scale.shape), shape)
        if (found := layout_for(sizes, shape)) is None:
            raise ValueError(
                f"{function}: scale has shape {sizes}, expected one row, or one for each sample"
            )
        promoted = (given[name].dtype for name in ("input", "residual", "scale"))
        out_dtype = checks.dtype(function, "out_dtype", options.out_dtype, checks.FLOATS)
        return cls(
            dtypes=dtypes,
            columns=columns,
            out_dtype=out_dtype or functools.reduce(torch.promote_types, promoted),
            layout=found[0],
            split=found[1],
            saves_input=scale.requires_grad,
        )

    def forward(self, given: Named) -> dict[str, Any]:
        return {"y": given["residual"] + given["scale"] * plus(given["input"], given["bias"])}

    def backward(self, given: Named) -> dict[str, Tensor]:
        dy = given["dy"]
        found = dict.fromkeys(("input", "bias"), dy * given["scale"]) | {"residual": dy}
        if self.saves_input:
            found["scale"] = dy * plus(given["input"], given["bias"])
        return found

    @property
    def saves(self) -> tuple[str, ...]:
        return ("scale", "input", "bias") if self.saves_input else ("scale",)

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        return {"dresidual": "dy"}

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        per, dtype = super().describe(name)
        return ("column" if self.layout == "rows" else "sample") if name == "scale" else per, dtype

    @property
    def arranges(self) -> bool:
        return True

    def arrange(self, operands: Operands) -> Operands:
        *others, scale = operands
        own = self.shape_of(self.describe("scale")[0], tuple(operands[0].shape))
        return *others, scale if scale.shape == own else scale.reshape(own)
