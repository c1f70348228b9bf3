"""The gated linear unit of a gated MLP: y = f(gate) * up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, curves
from normfuse.ops.declaration import Binder, Launcher, Named, Operand, Operation, Shape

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


@dataclass(frozen=True, kw_only=True)
class Packed(Operation):
    """A gate whose two factors lie in one tensor, whose gradient is written in one piece."""

    OPERANDS = (Operand("input"),)
    KEY = "input.shape[-1]"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "Packed":
        dtypes, input = checks.dtypes_of(cls, function, given), given["input"]
        columns = checks.last_dimension(function, tuple(input.shape))
        if columns[0] % 2:
            raise ValueError(f"{function}: input has {columns[0]} columns, expected two halves")
        return cls(dtypes=dtypes, columns=columns, out_dtype=input.dtype, **options._asdict())

    @property
    def saves(self) -> tuple[str, ...]:
        return ("input",)

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        """y is allocated from the input's shape, and dinput from dy's."""
        per = {"y": "half", "dinput": "double"}.get(name)
        return (per, self.out_dtype) if per else super().describe(name)

    def shape_of(self, per: str, shape: Shape) -> Shape:
        return (*shape[:-1], self.width // 2 if per == "half" else self.width)


@dataclass(frozen=True, kw_only=True)
class PackedGlu(Packed):
    """`Glu` of the two halves."""

    NAME, KERNEL = "packed_glu", "glu"

    class Options(NamedTuple):
        function: str
        gate_first: bool

    function: str
    gate_first: bool

    @property
    def halved(self) -> Glu:
        dtype, columns = self.out_dtype, (self.width // 2,)
        return Glu(dtypes=(dtype, dtype), columns=columns, out_dtype=dtype, function=self.function)

    @property
    def halves(self) -> tuple[str, str]:
        return ("gate", "up") if self.gate_first else ("up", "gate")

    def _unpacked(self, given: Named) -> Named:
        return {**given, **dict(zip(self.halves, given["input"].chunk(2, -1), strict=True))}

    def forward(self, given: Named) -> dict[str, Any]:
        return self.halved.forward(self._unpacked(given))

    def backward(self, given: Named) -> dict[str, Tensor]:
        found = self.halved.backward(self._unpacked(given))
        return {"input": torch.cat([found[name] for name in self.halves], -1)}

    def bind(self, binder: Binder, direction: str, names: Sequence[str | None]) -> Launcher:
        parts = {"input": self.halves, "dinput": tuple("d" + name for name in self.halves)}
        launch = binder(self.halved, direction, [p for n in names for p in parts.get(n or "", [n])])
        packed = [name in parts for name in names]

        def unpack(*tensors: Any) -> None:
            pairs = zip(tensors, packed, strict=True)
            launch(*[each for t, both in pairs for each in (t.chunk(2, -1) if both else (t,))])

        return unpack
