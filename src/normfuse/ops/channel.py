"""The norm over one inner dimension: a row is the channels of one position."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from normfuse.ops import checks
from normfuse.ops.declaration import Named, Operands, Shape
from normfuse.ops.plain import PlainNorm


@dataclass(frozen=True, kw_only=True)
class ChannelNorm(PlainNorm):
    NAME = "channel_norm"

    class Options(NamedTuple):
        dim: Any
        center: bool
        eps: Any
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        out_dtype: Any = None

    dim: int

    KEY = "(type({dim}), input.ndim, input.shape[{dim}], kind.channels_last(input, {dim}))"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "ChannelNorm":
        dtypes, input, dim = checks.dtypes_of(cls, function, given), given["input"], options.dim
        if not checks.is_integer(dim):
            raise TypeError(f"{function}: dim is {dim!r}, expected an integer")
        if not -input.ndim <= dim < input.ndim:
            raise ValueError(
                f"{function}: dim is {dim}, expected a dimension of {tuple(input.shape)}"
            )
        dim = int(dim) % input.ndim
        columns = (input.shape[dim],)
        checks.parameters(cls, function, given, columns)
        return cls(
            dtypes=dtypes,
            columns=columns,
            dim=dim,
            layout="rows" if cls.channels_last(input, dim) else "channels",
            **cls.shared_fields(function, options, given, input.dtype),
        )

    @staticmethod
    def channels_last(input: Tensor, dim: int) -> bool:
        """By strides alone, so that one position runs on the kernel that its batch would."""
        channel, *positions = input.stride()[dim:]
        return not positions or (channel == 1 and positions != [1] * len(positions))

    # Channels-last memory is rows already, and a view says so.

    @property
    def arranges(self) -> bool:
        return self.layout == "rows"

    def arrange(self, operands: Operands) -> Operands:
        return (operands[0].movedim(self.dim, -1), *operands[1:]) if self.arranges else operands

    def restore(self, y: Tensor) -> Tensor:
        return y.movedim(-1, self.dim) if self.arranges else y

    def columns_of(self, shape: Shape) -> Shape:
        return (shape[-1 if self.arranges else self.dim],)

    def to_rows(self, tensor: Tensor, per: str) -> Tensor:
        return tensor.movedim(self.dim, -1) if per == "element" and not self.arranges else tensor

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows if self.arranges else rows.movedim(-1, self.dim)

    def folded(self, per: str, shape: Shape) -> Shape | None:
        if per != "element" or self.arranges:
            return None
        return math.prod(shape[: self.dim]), self.width, math.prod(shape[self.dim + 1 :])
