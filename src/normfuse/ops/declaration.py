"""What an operation declares. The route, autograd, the operators and the back ends follow from it.

An operation is a class. An instance is one validated call of it: all but the data and row count.

Tensors go by name everywhere: the operands, the results (`y` first), the dropout `seed`, and a
gradient as "d" before its tensor's name. A name says what the tensor has one value for:

    element    it has the input's shape
    column     it has the shape `columns`
    sample     it has the columns of each sample, and broadcasts to the input
    scalar     it has one float32 for each row, and broadcasts to the input
    table      it has rows of its own width, which broadcast to the input's rows
    row        `stats`, which has a few float32 planes with one value for each row
               A loss's `target` has one integer for each row
    group      GroupNorm's `stats`, with one value for each group of each sample
    call       `seed`, which is two words; and `threads`, an integer that every kernel is given
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Operands = tuple[Any, ...]  # a tensor or None for each of OPERANDS
Named = Mapping[str, Any]
Shape = tuple[int, ...]
# Takes the tensors that were named when it was bound, and fills the results among them.
Launcher = Callable[..., Any]
# Takes an operation, "forward" or "backward", and names; an absent tensor's name is None.
Binder = Callable[["Operation", str, Sequence[str | None]], Launcher]


class Operand(NamedTuple):
    name: str
    per: str = "element"
    optional: bool = False
    broadcasts: bool = False  # its shape is then for KEY to tell, and may lack leading dimensions


class Gradients(NamedTuple):
    computed: tuple[str, ...]  # by the kernel
    sources: tuple[str | None, ...]  # for each operand: one of those, "dy", or None if unneeded


@dataclass(frozen=True, kw_only=True)
class Operation:
    NAME: ClassVar[str]  # of its registered operators
    KERNEL: ClassVar[str]
    OPERANDS: ClassVar[tuple[Operand, ...]]  # the first is "the input", whatever its name
    Options: ClassVar[Any]  # a NamedTuple of the other arguments, as the caller gives them
    # An expression for whatever `validate` decides by, besides the dtypes and the options' values.
    # It has the operands by name, options in braces, and this class as `kind`. It need not tell a
    # bad shape from a good one, because the bound call checks shapes.
    KEY: ClassVar[str]

    dtypes: tuple[torch.dtype | None, ...]  # of OPERANDS; an absent one has none
    columns: Shape
    out_dtype: torch.dtype
    dropout_p: float = 0.0
    # The shapes that the kernels see:
    #   rows            input [..., width]              parameters [width]
    #   samples         input [samples, rows, width]    parameters [samples, width]
    #   groups          input [rows, groups, width]     parameters [groups, width]
    #                   (an add norm's are [width], and only its modulations are for each sample)
    #   channels        input [samples, width, rows]    parameters [width]
    #   channels_last   input [samples, rows, width]    parameters [width]
    #   strided         input [..., width], with any strides but the last; results have their order
    layout: str = "rows"

    # ---- What each operation supplies

    @classmethod
    def validate(cls, function: str, given: Named, options: Any, out: Any) -> "Operation":
        """Raise for a bad argument of this public function, and fill in the defaults."""
        raise NotImplementedError

    def forward(self, given: Named) -> dict[str, Any]:
        """The definition, on rows in float32 or wider: from operands and seed to results."""
        raise NotImplementedError

    def backward(self, given: Named) -> dict[str, Tensor]:
        """From `saves` and the results' gradients to each operand's, not yet summed over rows."""
        raise NotImplementedError

    @property
    def saves(self) -> tuple[str, ...]:
        """The tensors that backward needs."""
        raise NotImplementedError

    # ---- What some replace

    @property
    def outputs(self) -> tuple[str, ...]:
        """The results that the caller gets."""
        return ("y",)

    @property
    def extras(self) -> tuple[str, ...]:
        """The results that are made only for backward."""
        return ()

    @property
    def tracked(self) -> tuple[str, ...]:
        """The extras through which higher derivatives flow."""
        return ()

    @property
    def planes(self) -> int:
        """Of `stats`."""
        return 0

    @property
    def equal_gradients(self) -> Mapping[str, str]:
        """Gradients that are another one, which the kernel then need not write."""
        return {}

    @property
    def width(self) -> int:
        return math.prod(self.columns)

    def obstacle(self, compiling: bool) -> str | None:
        """What the kernels do not cover in this call, if anything."""
        for dtype in self.all_dtypes:
            if dtype not in KERNEL_DTYPES:
                return "the kernels cover float32, bfloat16 and float16 only"
        return None if self.width else "its rows have no elements"

    def without_save_output(self) -> "Operation":
        return self

    def without_stats(self) -> "Operation | None":
        """The same with a backward that measures each row again, if the CPU's kernels can."""
        return None

    @property
    def arranges(self) -> bool:
        """Whether `arrange` and `restore` do anything."""
        return False

    def arrange(self, operands: Operands) -> Operands:
        """Views that autograd sees, such as broadcasts, which give each operand its own shape."""
        return operands

    def restore(self, y: Tensor) -> Tensor:
        return y

    def columns_of(self, shape: Shape) -> Shape:
        """The sizes of an arranged input that must equal `columns`."""
        return shape[-len(self.columns) :]

    def to_rows(self, tensor: Tensor, per: str) -> Tensor:
        """A view with a row in the last dimension, for `forward` and `backward`."""
        return tensor

    def from_rows(self, rows: Tensor) -> Tensor:
        """The reverse, for one value for each element."""
        return rows

    def folded(self, per: str, shape: Shape) -> Shape | None:
        """For an input of this shape, a tensor's shape in the layout. None for its own."""
        return None

    def shape_of(self, per: str, shape: Shape) -> Shape:
        """For an arranged input of this shape, the shape of a tensor."""
        if per == "row":
            return (self.planes * (math.prod(shape) // self.width),)
        if per == "scalar":
            return (*shape[: -len(self.columns)], *(1,) * len(self.columns))
        return shape if per == "element" else self.columns

    def bind(self, binder: Binder, direction: str, names: Sequence[str | None]) -> Launcher:
        return binder(self, direction, names)

    def describe(self, name: str) -> tuple[str, torch.dtype | None]:
        """What the named tensor has one value for, and its dtype. An absent one has none."""
        for operand, dtype in zip(self.OPERANDS, self.dtypes, strict=True):
            if operand.name == name:
                return operand.per, dtype
        if name == "y":
            return "element", self.out_dtype
        if name == "seed":
            return "call", torch.int32 if self.dropout_p > 0 else None
        if name.startswith("d"):
            return self.describe(name[1:])
        return "call", None

    # ---- What follows

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple([operand.name for operand in cls.OPERANDS])

    def dtype(self, name: str) -> torch.dtype | None:
        return self.describe(name)[1]

    def results(self, train: bool) -> tuple[str, ...]:
        return (*self.outputs, *self.extras) if train else self.outputs

    def writes(self, direction: str) -> tuple[str, ...]:
        """The tensors that a kernel fills, of which a call may want only some."""
        if direction == "forward":
            return self.results(train=True)
        return tuple(["d" + name for name in self.names()])

    def gradients(self, needs: Sequence[bool]) -> Gradients:
        pairs = zip(self.OPERANDS, needs, strict=True)
        wanted = ["d" + operand.name if need else None for operand, need in pairs]
        equal = {a: b for a, b in self.equal_gradients.items() if b in ("dy", *wanted)}
        computed = [name for name in wanted if name is not None and name not in equal]
        return Gradients(tuple(computed), tuple([equal.get(n, n) if n else None for n in wanted]))

    @property
    def folds(self) -> bool:
        """Whether the kernels see other shapes than the operands have."""
        return self.layout not in ("rows", "strided") or len(self.columns) > 1

    @property
    def quantizes(self) -> bool:
        return self.out_dtype.itemsize == 1

    @property
    def all_dtypes(self) -> list[torch.dtype]:
        """But for a quantised y's, as in the next."""
        every = [*self.dtypes, None if self.quantizes else self.out_dtype, self.dtype("h")]
        return [dtype for dtype in every if dtype is not None]

    @property
    def element_dtypes(self) -> set[torch.dtype]:
        """The types of the tensors that have a value for each element."""
        described = map(self.describe, (*self.names(), *self.results(train=True)))
        dtypes = {dtype for per, dtype in described if dtype and per in ("element", "table")}
        return dtypes - {self.out_dtype} if self.quantizes else dtypes

    @property
    def compute_dtype(self) -> torch.dtype:
        """float32, unless a wider type takes part."""
        widest = torch.float32
        for dtype in self.all_dtypes:
            widest = torch.promote_types(widest, dtype)
        return widest
