"""A norm whose scale and shift come with the input: y = n * f(scale) + shift."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from normfuse.ops import checks, curves, modulation
from normfuse.ops.declaration import Named, Operand, Operands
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
        fields = dict(cls.shared_fields(function, options, given, input.dtype))
        tensors = {name: given[name] for name in ("scale", "shift") if given[name] is not None}
        sizes = [modulation.padded(function, n, tuple(t.shape), shape) for n, t in tensors.items()]
        if options.out_dtype is None:
            fields["out_dtype"] = checks.widened(fields["out_dtype"], *tensors.values())
        fields.update(dtypes=dtypes, columns=columns)
        fields.update(function="sigmoid" if options.sigmoid else "one_plus")
        layout, split = modulation.layout_for(sizes, shape)
        if layout == "rows":
            shapes = [tensor.shape for tensor in tensors.values()]
            expands = False if shapes == [input.shape] * len(shapes) else True  # not a SymBool
            return AdaptiveNorm(expands=expands, **fields)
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
class SampleAdaptiveNorm(modulation.BySample, AdaptiveNorm):
    """With a scale and a shift for each sample, whose gradients the kernel sums over its rows."""

    NAME = "sample_adaptive_norm"
    OPERANDS = (
        Operand("input"),
        Operand("scale", "sample"),
        Operand("shift", "sample", optional=True),
    )

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        return {}
