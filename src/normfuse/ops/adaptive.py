"""A norm whose scale and shift come with the input: y = n * f(scale) + shift."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, curves
from normfuse.ops.declaration import Named, Operand, Operands, Shape
from normfuse.ops.norm import Norm, plus


@dataclass(frozen=True, kw_only=True)
class AdaptiveNorm(Norm):
    """With a scale and a shift for each element. Those that broadcast are expanded."""

    NAME = "adaptive_norm"
    OPERANDS = (Operand("input"), Operand("scale"), Operand("shift", optional=True))

    class Options(NamedTuple):
        center: bool
        eps: Any
        sigmoid: Any
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        out_dtype: Any = None

    function: str
    expands: bool

    KEY = "(input.shape, scale.shape, shift is None or shift.shape)"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "AdaptiveNorm":
        dtypes, input = checks.dtypes_of(cls, function, given), given["input"]
        shape = tuple(input.shape)
        columns = checks.last_dimension(function, shape)
        fields = dict(cls.shared_fields(function, options, input, input.dtype))
        varies = [False] * (input.ndim - 1)
        for name in ("scale", "shift"):
            if given[name] is not None:
                sizes = _padded(function, name, tuple(given[name].shape), shape)
                for index in range(input.ndim - 1):
                    if sizes[index] != 1:
                        varies[index] = True
                fields["out_dtype"] = torch.promote_types(fields["out_dtype"], given[name].dtype)
        fields.update(dtypes=dtypes, columns=columns)
        fields.update(function="sigmoid" if options.sigmoid else "one_plus")

        # To be folded, the dimensions along which they vary must lie together, as must the rest.
        flags = [(i, flag) for i, flag in enumerate(varies) if shape[i] != 1]
        changes = [flags[k][0] for k in range(1, len(flags)) if flags[k][1] != flags[k - 1][1]]
        if len(changes) > 1 or False not in [flag for _, flag in flags]:
            shapes = [given[name].shape for name in ("scale", "shift") if given[name] is not None]
            expands = False if shapes == [input.shape] * len(shapes) else True  # not a SymBool
            return AdaptiveNorm(expands=expands, **fields)
        layout = "groups" if flags[-1][1] else "samples"
        split = changes[0] if changes else 0
        return SampleAdaptiveNorm(expands=True, layout=layout, split=split, **fields)

    def forward(self, given: Named) -> dict[str, Any]:
        normalized = self.normalize(given["input"], given)
        y = plus(normalized.n * curves.value(self.function, given["scale"]), given["shift"])
        return {"y": y, "normalized": normalized}

    def backward(self, given: Named) -> dict[str, Tensor]:
        scale, dy, normalized = given["scale"], given["dy"], self.normalize(given["input"], given)
        return {
            "input": self.differentiate(dy * curves.value(self.function, scale), normalized, given),
            "scale": dy * normalized.n * curves.slope(self.function, scale),
            "shift": dy,
        }

    @property
    def saves(self) -> tuple[str, ...]:
        return ("input", "stats", "scale")

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        return {"dshift": "dy"}

    @property
    def arranges(self) -> bool:
        return self.expands

    def arrange(self, operands: Operands) -> Operands:
        input, *others = operands
        shape = self.shape_of(self.describe("scale")[0], tuple(input.shape))
        return (input, *[t if t is None or t.shape == shape else t.expand(shape) for t in others])


@dataclass(frozen=True, kw_only=True)
class SampleAdaptiveNorm(AdaptiveNorm):
    """With a scale and a shift for each sample, whose gradients the kernel sums over its rows."""

    NAME = "sample_adaptive_norm"
    OPERANDS = (
        Operand("input"),
        Operand("scale", "sample"),
        Operand("shift", "sample", optional=True),
    )

    split: int  # the samples' dimensions come before it, or in the groups layout, from it on

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        return {}

    def shape_of(self, per: str, shape: Shape) -> Shape:
        if per != "sample":
            return super().shape_of(per, shape)
        if self.layout == "groups":
            return (*(1,) * self.split, *shape[self.split :])
        return (*shape[: self.split], *(1,) * (len(shape) - 1 - self.split), self.width)

    def folded(self, per: str, shape: Shape) -> Shape | None:
        outer, inner = math.prod(shape[: self.split]), math.prod(shape[self.split : -1])
        if per == "element":
            return outer, inner, self.width
        return inner if self.layout == "groups" else outer, self.width


def _padded(function: str, name: str, shape: Shape, input: Shape) -> Shape:
    """The shape with the input's rank, if it broadcasts to the input's."""
    sizes = (1,) * (len(input) - len(shape)) + shape
    fits = len(sizes) == len(input) and sizes[-1] == input[-1]
    if not fits or any(a != 1 and a != b for a, b in zip(sizes, input, strict=True)):
        raise ValueError(
            f"{function}: {name} has shape {shape}, expected rows of {input[-1]} "
            f"that broadcast to input's {input}"
        )
    return sizes
