"""The norm of a residual sum: h = alpha * residual + dropout(input + input_bias)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, dropout
from normfuse.ops.declaration import Named, Operand, Operands, Operation, Shape
from normfuse.ops.norm import Norm, allowed, plus, rounded

BROADCAST_DROPOUT = "input is broadcast after its dropout"


@dataclass(frozen=True, kw_only=True)
class AddNorm(Norm):
    NAME = "add_norm"
    OPERANDS: ClassVar[tuple[Operand, ...]] = (
        Operand("input"),
        Operand("residual", broadcasts=True),
        Operand("input_bias", "column", optional=True),
        Operand("weight", "column", optional=True),
        Operand("bias", "column", optional=True),
    )

    class Options(NamedTuple):
        center: bool
        eps: Any
        alpha: Any = 1.0
        dropout_p: Any = 0.0
        return_sum: Any = False
        sum_dtype: Any = None
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        out_dtype: Any = None
        save_output: Any = False

    alpha: float
    return_sum: bool
    sum_dtype: torch.dtype
    broadcast: str  # "none", "residual", or "input" if that is not the larger of the two

    KEY = "shape[-1] if (shape := input.shape) == residual.shape else (shape, residual.shape)"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "AddNorm":
        return cls(**cls.fields_of(function, given, options, out))

    @classmethod
    def fields_of(cls, function: str, given: Named, options: Any, out: Any) -> dict[str, Any]:
        dtypes = checks.dtypes_of(cls, function, given, allowed(options.center))
        input, residual = given["input"], given["residual"]
        shape = cls.shape_of_sum(function, input, residual)
        columns = checks.last_dimension(function, shape)
        checks.parameters(cls, function, given, columns)
        dtype = checks.promoted(cls.dtype_of_branch(given), (residual.dtype, residual.ndim))[0]
        fields = cls.shared_fields(function, options, given, dtype)
        sum_dtype = checks.dtype(function, "sum_dtype", options.sum_dtype, allowed(options.center))
        checks.out(function, out, input, shape, fields["out_dtype"])
        return_sum = bool(options.return_sum)
        return dict(
            dtypes=dtypes,
            columns=columns,
            alpha=checks.number(function, "alpha", options.alpha),
            dropout_p=checks.number(function, "dropout_p", options.dropout_p, low=0.0, high=1.0),
            return_sum=return_sum,
            sum_dtype=sum_dtype or dtype,
            broadcast=_broadcast_operand(tuple(input.shape), tuple(residual.shape), shape),
            saved="y" if cls.saves_output(options, out) else "h" if return_sum else "n",
            **fields,
        )

    @staticmethod
    def shape_of_sum(function: str, input: Tensor, residual: Tensor) -> Shape:
        return _broadcast(function, tuple(input.shape), tuple(residual.shape))

    @classmethod
    def dtype_of_branch(cls, given: Named) -> tuple[torch.dtype, int]:
        """With its rank."""
        return given["input"].dtype, given["input"].ndim

    def forward(self, given: Named) -> dict[str, Any]:
        branch = plus(given["input"], given["input_bias"])
        branch = self.scaled(dropout.apply(branch, self.dropout_p, given["seed"]), given)
        h = self.alpha * given["residual"] + branch
        return {"h": h, **self.affine(rounded(h, self.sum_dtype) if self.return_sum else h, given)}

    def scaled(self, branch: Tensor, given: Named) -> Tensor:
        return branch

    def backward(self, given: Named) -> dict[str, Tensor]:
        found = self.affine_backward(given)
        dh = found.pop("h")
        return {**self.branch_backward(dh, given), "residual": self.alpha * dh, **found}

    def branch_backward(self, dh: Tensor, given: Named) -> dict[str, Tensor]:
        dinput = self.scaled(dropout.apply(dh, self.dropout_p, given["seed"]), given)
        return {"input": dinput, "input_bias": dinput}

    @property
    def saves(self) -> tuple[str, ...]:
        return (*super().saves, "seed")

    @property
    def outputs(self) -> tuple[str, ...]:
        own = ("y", "scales") if self.quantizes else ("y",)  # dynamo cannot ask `super` for it
        return (*own, "h") if self.return_sum else own

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        """As for torch's addition."""
        alike = self.dtype("input") == self.dtype("residual")
        return {"dresidual": "dinput"} if alike and self.alpha == 1 and not self.dropout_p else {}

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        return ("element", self.sum_dtype) if name in ("h", "n") else super().describe(name)

    def obstacle(self, compiling: bool) -> str | None:
        if self.broadcast == "input" and self.dropout_p > 0:
            return BROADCAST_DROPOUT
        return super().obstacle(compiling)

    def without_save_output(self) -> Operation:
        return replace(self, saved="h" if self.return_sum else "n")

    @property
    def arranges(self) -> bool:
        return self.broadcast != "none"

    def arrange(self, operands: Operands) -> Operands:
        input, residual, *others = operands
        if self.broadcast == "residual":
            return (input, residual.expand_as(input), *others)
        if self.broadcast == "input" and not self.dropout_p:
            return (*torch.broadcast_tensors(input, residual), *others)
        return operands


def _broadcast_operand(input: Shape, residual: Shape, shape: Shape) -> str:
    if input != shape:
        return "input"
    padded = (1,) * (len(shape) - len(residual)) + residual
    return "none" if residual and padded == shape else "residual"


def _broadcast(function: str, input: Shape, residual: Shape) -> Shape:
    rank = max(len(input), len(residual))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (input, residual)]
    sizes = []
    for ours, theirs in zip(*padded, strict=True):
        if ours != theirs and ours != 1 and theirs != 1:
            raise ValueError(
                f"{function}: residual has shape {residual}, "
                f"expected one that broadcasts with input's {input}"
            )
        sizes.append(theirs if ours == 1 else ours)
    return tuple(sizes)
