"""RMSNorm with a gate: y = n * weight * f(gate), or with gate_first, h = input * f(gate)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from normfuse.ops import checks, curves
from normfuse.ops.declaration import Named, Operand, Shape
from normfuse.ops.norm import Norm, regrouped
from normfuse.ops.quantization import Quantized


@dataclass(frozen=True, kw_only=True)
class GatedNorm(Norm):
    NAME = "gated_norm"
    OPERANDS = (Operand("input"), Operand("gate"), Operand("weight", "column", optional=True))

    class Options(NamedTuple):
        group_size: Any
        eps: Any
        gate_first: Any
        function: Any = "silu"
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        out_dtype: Any = None
        center: bool = False

    gate_first: bool
    function: str
    groups: int

    KEY = "(input.shape[-1], type({group_size}))"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "GatedNorm":
        dtypes = checks.dtypes_of(cls, function, given)
        input, gate, size = given["input"], given["gate"], options.group_size
        (width,) = columns = checks.last_dimension(function, tuple(input.shape))
        checks.parameters(cls, function, given, columns)
        if gate.shape != input.shape:
            raise ValueError(
                f"{function}: gate has shape {tuple(gate.shape)}, "
                f"expected input's {tuple(input.shape)}"
            )
        if size is not None and not checks.is_integer(size):
            raise TypeError(f"{function}: group_size is {size!r}, expected an integer or None")
        whole = size is None or size == width
        if not whole and (size <= 0 or width % size):
            raise ValueError(f"{function}: group_size is {size}, expected a divisor of {width}")
        groups = 1 if whole or width == 0 else width // int(size)
        if groups > 1 and isinstance(options.out_dtype, Quantized):
            raise ValueError(
                f"{function}: group_size is {size}, expected whole rows for a quantised result"
            )
        return cls(
            dtypes=dtypes,
            columns=columns,
            gate_first=bool(options.gate_first),
            function=checks.choice(function, "function", options.function, ("silu", "sigmoid")),
            groups=groups,
            layout="rows" if whole else "groups",
            **cls.shared_fields(function, options, given, input.dtype),
        )

    def forward(self, given: Named) -> dict[str, Any]:
        input, factor = given["input"], curves.value(self.function, given["gate"])
        normalized = self.normalize(input * factor if self.gate_first else input, given)
        y = self.weighted(normalized.n, given["weight"])
        return {"y": y if self.gate_first else self.rounded(y) * factor, "normalized": normalized}

    def backward(self, given: Named) -> dict[str, Tensor]:
        input, gate, weight, dy = given["input"], given["gate"], given["weight"], given["dy"]
        factor, slope = curves.value(self.function, gate), curves.slope(self.function, gate)
        normalized = self.normalize(input * factor if self.gate_first else input, given)
        n, dweighted = normalized.n, dy if self.gate_first else dy * factor
        dh = self.differentiate(self.times_gain(dweighted, weight), normalized, given)
        dfactor = dh * input if self.gate_first else dy * self.times_gain(n, weight)
        dinput = dh * factor if self.gate_first else dh
        return {"input": dinput, "gate": dfactor * slope, "weight": dweighted * self.rounded(n)}

    @property
    def saves(self) -> tuple[str, ...]:
        return (*super().saves, "gate")

    @property
    def width(self) -> int:
        return self.columns[0] // self.groups

    def to_rows(self, tensor: Tensor, per: str) -> Tensor:
        return tensor if self.layout == "rows" else regrouped(tensor, 1, self.groups, self.width)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows if self.layout == "rows" else regrouped(rows, 2, self.columns[0])

    def folded(self, per: str, shape: Shape) -> Shape | None:
        if self.layout == "rows":
            return None
        rows = (math.prod(shape[:-1]),) if per == "element" else ()
        return (*rows, self.groups, self.width)
