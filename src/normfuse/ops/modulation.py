"""Tensors that come with the input and broadcast to it, and the layout that spares copying them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from normfuse.ops.declaration import Operation, Shape


def padded(function: str, name: str, shape: Shape, input: Shape, scalars: bool = False) -> Shape:
    """The shape with the input's rank, if it broadcasts to the input's.

    With `scalars`, it may have one value for a whole row.
    """
    sizes = (1,) * (len(input) - len(shape)) + shape
    fits = len(sizes) == len(input) and (scalars or sizes[-1] == input[-1])
    if not fits or any(a != 1 and a != b for a, b in zip(sizes, input, strict=True)):
        expected = "one that broadcasts" if scalars else f"rows of {input[-1]} that broadcast"
        raise ValueError(
            f"{function}: {name} has shape {shape}, expected {expected} to input's {input}"
        )
    return sizes


def layout_for(modulations: Sequence[Shape], shape: Shape) -> tuple[str, int]:
    """The layout and its split, for padded shapes. In "rows" they have to be expanded."""
    flags = [
        (index, any(sizes[index] != 1 for sizes in modulations))
        for index in range(len(shape) - 1)
        if shape[index] != 1
    ]
    flags = [(index, True if varies else False) for index, varies in flags]  # not a SymBool
    # To be folded, the dimensions along which they vary must lie together, as must the rest.
    changes = [flags[k][0] for k in range(1, len(flags)) if flags[k][1] != flags[k - 1][1]]
    if len(changes) > 1 or False not in [varies for _, varies in flags]:
        return "rows", 0
    return "groups" if flags[-1][1] else "samples", changes[0] if changes else 0


@dataclass(frozen=True, kw_only=True)
class BySample(Operation):
    """The shapes of an operation that may have operands for each sample."""

    split: int  # the samples' dimensions come before it, or in the groups layout, from it on

    def shape_of(self, per: str, shape: Shape) -> Shape:
        if per != "sample":
            return super().shape_of(per, shape)
        if self.layout == "groups":
            return (*(1,) * self.split, *shape[self.split :])
        return (*shape[: self.split], *(1,) * (len(shape) - 1 - self.split), self.width)

    def folded(self, per: str, shape: Shape) -> Shape | None:
        if self.layout == "rows" or per == "column":
            return None
        outer, inner = math.prod(shape[: self.split]), math.prod(shape[self.split : -1])
        if per == "element":
            return outer, inner, self.width
        return inner if self.layout == "groups" else outer, self.width
