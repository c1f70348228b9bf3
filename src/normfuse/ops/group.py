"""GroupNorm: y = f(n * weight + bias), where a row is one sample's group of channels."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import checks, curves
from normfuse.ops.declaration import Named, Operand, Operands, Shape
from normfuse.ops.norm import Norm, Normalized, plus


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Norm):
    NAME = KERNEL = "group_norm"
    OPERANDS = (
        Operand("input"),
        Operand("weight", "column", optional=True),
        Operand("bias", "column", optional=True),
    )

    class Options(NamedTuple):
        num_groups: Any
        eps: Any
        activation: Any
        center: bool = True
        weight_offset: Any = 0.0
        round_before_weight: Any = False
        out_dtype: Any = None

    groups: int
    function: str

    KEY = "(type({num_groups}), input.ndim, input.shape[1], kind.channels_last(input))"

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "GroupNorm":
        dtypes, input = checks.dtypes_of(cls, function, given), given["input"]
        groups = options.num_groups
        if input.is_nested:
            raise TypeError(f"{function}: input is a nested tensor, expected a dense one")
        if input.ndim < 2:
            raise ValueError(
                f"{function}: input has shape {tuple(input.shape)}, expected [batch, channels, ...]"
            )
        (channels,) = columns = (input.shape[1],)
        if not checks.is_integer(groups):
            raise TypeError(f"{function}: num_groups is {groups!r}, expected an integer")
        if (groups := int(groups)) <= 0 or channels % groups:
            raise ValueError(
                f"{function}: num_groups is {groups}, "
                f"expected a divisor of input's {channels} channels"
            )
        checks.parameters(cls, function, given, columns)
        return cls(
            dtypes=dtypes,
            columns=columns,
            groups=groups,
            function=checks.activation(function, options.activation) or "identity",
            layout="channels_last" if cls.channels_last(input) else "channels",
            **cls.shared_fields(function, options, given, input.dtype),
        )

    @staticmethod
    def channels_last(input: Tensor) -> bool:
        """The rule by which torch picks a result's memory format, for any rank."""
        sizes, strides = input.shape, input.stride()
        if len(sizes) < 3 or not 0 < strides[1] <= strides[-1]:
            return False
        least = 0
        for dim in (1, *range(len(sizes) - 1, 1, -1), 0):
            if sizes[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
                return False
            least = strides[dim] * sizes[dim] if dim else 0
        return True

    # ---- The definition, on [batch, ..., channels]

    def forward(self, given: Named) -> dict[str, Any]:
        normalized, _, z = self._affine(given)
        return {"y": curves.value(self.function, z), "normalized": normalized}

    def backward(self, given: Named) -> dict[str, Tensor]:
        normalized, n, z = self._affine(given)
        dz = given["dy"] * curves.slope(self.function, z)
        g = self._by_group(self.times_gain(dz, given["weight"]))
        dinput = _by_channel(self.differentiate(g, normalized, given), dz)
        return {"input": dinput, "weight": dz * n, "bias": dz}

    def _affine(self, given: Named) -> tuple[Normalized, Tensor, Tensor]:
        """Each group's norm, and n and z in the input's shape."""
        normalized = self.normalize(self._by_group(given["input"]), given)
        n = _by_channel(normalized.n, given["input"])
        return normalized, n, plus(self.times_gain(n, given["weight"]), given.get("bias"))

    def _by_group(self, tensor: Tensor) -> Tensor:
        size = math.prod(tensor.shape[1:-1]) * (self.width // self.groups)
        return tensor.movedim(-1, 1).reshape(tensor.shape[0], self.groups, size)

    # ---- What is saved

    @property
    def saves(self) -> tuple[str, ...]:
        return ("input", "stats", "weight", *(["bias"] if self.function == "silu" else []))

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        return ("group", torch.float32) if name == "stats" else super().describe(name)

    def shape_of(self, per: str, shape: Shape) -> Shape:
        if per == "group":
            return (shape[0] * self.planes * self.groups,)
        return super().shape_of(per, shape)

    def stats_of(self, normalized: Normalized, shape: Shape) -> Tensor:
        if 0 in shape:
            return normalized.n.new_zeros(self.shape_of("group", shape))
        return torch.stack([1 / normalized.deviation, *normalized.means], 1).flatten()

    # ---- Layouts. A view puts channels-last memory in its own order.

    @property
    def arranges(self) -> bool:
        return self.layout == "channels_last"

    def arrange(self, operands: Operands) -> Operands:
        return (operands[0].movedim(1, -1), *operands[1:]) if self.arranges else operands

    def restore(self, y: Tensor) -> Tensor:
        return y.movedim(-1, 1) if self.arranges else y

    def columns_of(self, shape: Shape) -> Shape:
        return (shape[-1 if self.arranges else 1],)

    def to_rows(self, tensor: Tensor, per: str) -> Tensor:
        return tensor.movedim(1, -1) if per == "element" and not self.arranges else tensor

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows if self.arranges else rows.movedim(-1, 1)

    def folded(self, per: str, shape: Shape) -> Shape | None:
        if per != "element" or len(shape) == 3:
            return None
        if self.arranges:
            return shape[0], math.prod(shape[1:-1]), self.width
        return shape[0], self.width, math.prod(shape[2:])


def _by_channel(groups: Tensor, like: Tensor) -> Tensor:
    return groups.reshape(like.shape[0], like.shape[-1], *like.shape[1:-1]).movedim(1, -1)
