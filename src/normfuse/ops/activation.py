"""An MLP's bias, activation and dropout: y = dropout(f(input + bias))."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from normfuse.ops import checks, curves, dropout
from normfuse.ops.declaration import Named, Operand, Operation
from normfuse.ops.norm import plus


@dataclass(frozen=True, kw_only=True)
class Activation(Operation):
    NAME = KERNEL = "activation"
    OPERANDS = (Operand("input"), Operand("bias", "column", optional=True))

    class Options(NamedTuple):
        function: str
        dropout_p: Any

    function: str

    KEY = "input.shape[-1]"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "Activation":
        dtypes, input = checks.dtypes_of(cls, function, given), given["input"]
        columns = checks.last_dimension(function, tuple(input.shape))
        checks.parameters(cls, function, given, columns)
        return cls(
            dtypes=dtypes,
            columns=columns,
            out_dtype=input.dtype,
            function=options.function,
            dropout_p=checks.number(function, "dropout_p", options.dropout_p, low=0.0, high=1.0),
        )

    def forward(self, given: Named) -> dict[str, Any]:
        activated = curves.value(self.function, plus(given["input"], given["bias"]))
        return {"y": dropout.apply(activated, self.dropout_p, given["seed"])}

    def backward(self, given: Named) -> dict[str, Tensor]:
        dz = dropout.apply(given["dy"], self.dropout_p, given["seed"])
        if self.function != "identity":
            dz = dz * curves.slope(self.function, plus(given["input"], given["bias"]))
        return {"input": dz, "bias": dz}

    @property
    def saves(self) -> tuple[str, ...]:
        return ("seed",) if self.function == "identity" else ("input", "bias", "seed")
