"""Rotary embeddings of z, which is the input or its norm.

    y = z * cos + turn(z) * sin          on the first cos.shape[-1] columns; the rest pass through
    dz = dy * cos - turn(dy * sin)

`turn` maps the two halves (a, b) of those columns to (-b, a), or each neighbouring pair.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import checks
from normfuse.ops.declaration import Named, Operand, Operation
from normfuse.ops.norm import Norm, regrouped

MOST_DIMENSIONS, WIDEST = 4, 4096
_TABLES = (Operand("cos", "table", broadcasts=True), Operand("sin", "table", broadcasts=True))


@dataclass(frozen=True, kw_only=True)
class Rotary(Operation):
    NAME = KERNEL = "rotary"
    OPERANDS: ClassVar[tuple[Operand, ...]] = (Operand("input"), *_TABLES)
    KEY = (
        "(input.ndim, input.shape[-1], cos.shape[-1], sin.shape[-1],"
        " (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled())"
    )

    class Options(NamedTuple):
        interleaved: Any
        out_dtype: Any = None

    interleaved: bool
    rotated: int  # columns
    rank: int
    trains_tables: bool

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "Rotary":
        dtypes, input = checks.dtypes_of(cls, function, given), given["input"]
        shape = tuple(input.shape)
        columns = checks.last_dimension(function, shape)
        _check_tables(function, given, shape)
        checks.parameters(cls, function, given, columns)
        fields = cls.own_fields(function, options, input)
        if options.out_dtype is None:
            tables = torch.promote_types(given["cos"].dtype, given["sin"].dtype)
            fields["out_dtype"] = torch.promote_types(fields["out_dtype"], tables)
        checks.out(function, out, input, shape, fields["out_dtype"])
        trains = given["cos"].requires_grad or given["sin"].requires_grad
        return cls(
            dtypes=dtypes,
            columns=columns,
            layout="strided",
            interleaved=bool(options.interleaved),
            rotated=given["cos"].shape[-1],
            rank=len(shape),
            trains_tables=trains and torch.is_grad_enabled(),
            **fields,
        )

    @classmethod
    def own_fields(cls, function: str, options: Any, input: Tensor) -> dict[str, Any]:
        out_dtype = checks.dtype(function, "out_dtype", options.out_dtype, checks.FLOATS)
        return {"out_dtype": out_dtype or input.dtype}

    def forward(self, given: Named) -> dict[str, Any]:
        return {"y": self.rotate(given["input"], given)}

    def backward(self, given: Named) -> dict[str, Tensor]:
        return {"input": self.rotate_back(given)}

    def rotate(self, z: Tensor, given: Named) -> Tensor:
        return self._joined(z, given["cos"], self._turn(z[..., : self.rotated]) * given["sin"])

    def rotate_back(self, given: Named) -> Tensor:
        dy = given["dy"]
        part = dy if self.rotated == self.width else dy[..., : self.rotated]
        return self._joined(dy, given["cos"], -self._turn(part * given["sin"]))

    def _turn(self, z: Tensor) -> Tensor:
        if self.interleaved:
            return regrouped(torch.stack([-z[..., 1::2], z[..., ::2]], -1), 2, self.rotated)
        return torch.cat([-z[..., self.rotated // 2 :], z[..., : self.rotated // 2]], -1)

    def _joined(self, z: Tensor, cos: Tensor, turned: Tensor) -> Tensor:
        """Padding, unlike concatenating, keeps z's order of strides."""
        if self.rotated == self.width:
            return z * cos + turned
        rest = (0, self.width - self.rotated)
        return z * F.pad(cos, rest, value=1.0) + F.pad(turned, rest)

    @property
    def saves(self) -> tuple[str, ...]:
        return ("cos", "sin")

    def obstacle(self, compiling: bool) -> str | None:
        if self.trains_tables:
            return "cos or sin needs a gradient"
        if self.rank > MOST_DIMENSIONS or self.width > WIDEST:
            return f"the kernels take {MOST_DIMENSIONS} dimensions and {WIDEST} columns at most"
        return super().obstacle(compiling)


@dataclass(frozen=True, kw_only=True)
class RotaryNorm(Rotary, Norm):
    NAME = "rotary_norm"
    OPERANDS: ClassVar[tuple[Operand, ...]] = (
        *Rotary.OPERANDS,
        Operand("weight", "column", optional=True),
        Operand("bias", "column", optional=True),
    )

    class Options(NamedTuple):
        interleaved: Any
        center: bool
        eps: Any
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        out_dtype: Any = None

    @classmethod
    def own_fields(cls, function: str, options: Any, input: Tensor) -> dict[str, Any]:
        checks.dtype(function, "out_dtype", options.out_dtype, checks.FLOATS)
        return dict(cls.shared_fields(function, options, {"input": input}, input.dtype))

    def forward(self, given: Named) -> dict[str, Any]:
        return {"y": self.rotate(self.affine(given["input"], given)["y"], given)}

    def backward(self, given: Named) -> dict[str, Tensor]:
        found = self.affine_backward({**given, "dy": self.rotate_back(given)})
        return {"input": found.pop("h"), **found}

    @property
    def saves(self) -> tuple[str, ...]:
        return ("input", "weight", "cos", "sin")

    @property
    def extras(self) -> tuple[str, ...]:
        """A head's row is so short that backward measures it again."""
        return ()


def _check_tables(function: str, given: Named, shape: tuple[int, ...]) -> None:
    for name in ("cos", "sin"):
        table = tuple(given[name].shape)
        if not checks.spreads(table, shape):
            raise ValueError(
                f"{function}: {name} has shape {table}, "
                f"expected rows that broadcast to those of input's {shape}"
            )
        if table[-1] % 2 or not 0 < table[-1] <= shape[-1] or table[-1] != given["cos"].shape[-1]:
            expected = (
                f"an even number from 2 to {shape[-1]}" if name == "cos" else "as many as cos"
            )
            raise ValueError(f"{function}: {name} has {table[-1]} columns, expected {expected}")
