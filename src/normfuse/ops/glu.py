"""The gated linear unit of a gated MLP: y = f(gate) * up."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, curves
from normfuse.ops.declaration import Named, Operand, Operation

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "sigmoid")


@dataclass(frozen=True, kw_only=True)
class Glu(Operation):
    NAME = KERNEL = "glu"
    OPERANDS = (Operand("gate"), Operand("up"))
    KEY = "gate.shape[-1]"

    class Options(NamedTuple):
        function: Any
        out_dtype: Any = None

    function: str

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "Glu":
        dtypes, gate, up = checks.dtypes_of(cls, function, given), given["gate"], given["up"]
        columns = checks.last_dimension(function, tuple(gate.shape), "gate")
        if up.shape != gate.shape:
            raise ValueError(
                f"{function}: up has shape {tuple(up.shape)}, expected gate's {tuple(gate.shape)}"
            )
        out_dtype = checks.dtype(function, "out_dtype", options.out_dtype, checks.FLOATS)
        out_dtype = out_dtype or torch.promote_types(gate.dtype, up.dtype)
        checks.out(function, out, gate, tuple(gate.shape), out_dtype)
        curve = checks.choice(function, "function", options.function, FUNCTIONS)
        return cls(dtypes=dtypes, columns=columns, out_dtype=out_dtype, function=curve)

    def forward(self, given: Named) -> dict[str, Any]:
        return {"y": curves.value(self.function, given["gate"]) * given["up"]}

    def backward(self, given: Named) -> dict[str, Tensor]:
        gate, dy = given["gate"], given["dy"]
        return {
            "gate": dy * given["up"] * curves.slope(self.function, gate),
            "up": dy * curves.value(self.function, gate),
        }

    @property
    def saves(self) -> tuple[str, ...]:
        return ("gate", "up")
