"""A stand-in for a tensor, which works out each of its columns as a formula.

    x[..., 0] * cos[..., 0] - x[..., 4] * sin[..., 0]      {(0, (cos, 0)): 1, (4, (sin, 0)): -1}

It allows only operations that are linear, and that treat each row alike. So the formulas hold for
every row, and for the gradient. A sample with two rows in each dimension gives dtypes and strides.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.accelerate.probe import tables
from normfuse.accelerate.probe.running import Declined
from normfuse.accelerate.probe.tables import Recording, Table, Traced, leaves, pinned

Factor = tuple[str, int]  # a table's variable, and one of its columns
Formula = dict[tuple[int, Factor | None], float]  # by a column of the input, and its factor

COMBINES = "it combines its inputs"
NOT_LINEAR = "it does more than multiply its input by tables"
_ROWS = "it reshapes or cuts its input along another dimension than the last"
# From the arguments after the first, to the dimensions that they name.
_DIMS: dict[str, Callable[..., Any]] = {
    "cat concat concatenate stack unbind": lambda dim=0: dim,
    "chunk split": lambda chunks, dim=0: dim,
    "squeeze unsqueeze select narrow": lambda dim, *_: dim,
    "transpose": lambda dim0, dim1: (dim0, dim1),
    "flatten": lambda start_dim=0, end_dim=-1: start_dim,
    "unflatten": lambda dim, sizes: dim,
    "flip": lambda *given, dims=(): (given, dims),
    "roll": lambda shifts, dims=0: dims,
}
_DIMS = {name: dims for names, dims in _DIMS.items() for name in names.split()}
_SAME = tables.CASTS | {"contiguous", "clone", "view_as_real", "view_as_complex"}


class Input(NamedTuple):
    trace: "Trace"
    place: int  # among the parameters
    sample: Tensor
    lengths: tuple[Any, ...]  # of its leading dimensions
    order: tuple[int, ...]  # in which the rows now have those
    dtypes: set[torch.dtype]  # of all that came from it


class Rows(Traced):
    """A tensor that depends on one input, and has its leading dimensions."""

    def __init__(self, input: Input, sample: Tensor, formulas: list[Formula]) -> None:
        self.input, self.recording = input, input.trace
        self.lengths = tuple(input.lengths[dim] for dim in input.order)
        self.sample, self.formulas = sample, formulas  # two for each complex number
        self.columns = tuple(sample.shape[len(self.lengths) :])
        self.shape = (*self.lengths, *self.columns)
        if not (sample.is_floating_point() or sample.dtype in (torch.cfloat, torch.cdouble)):
            raise Declined(f"it casts its input to {sample.dtype}")
        input.dtypes.add(sample.dtype)

    def places(self, first: int = 0) -> Tensor:
        """One row, which numbers the formulas."""
        if self.sample.is_complex():
            raise Declined("it rearranges complex numbers")
        numbers = torch.arange(first, first + len(self.formulas))
        return numbers.view((1,) * len(self.lengths) + self.columns)


class Trace(Recording):
    def __init__(self, device: torch.device, autocast: torch.dtype | None) -> None:
        super().__init__(device, autocast)
        self.operators = 0  # that were applied to rows

    def rows(self, shape: Sequence[int], sample: Tensor) -> Rows:
        """An input. Its lengths of 1, and its width, are the same in every call."""
        place, name = len(self.parameters), self.parameter(shape)
        lengths = [
            n if n == 1 else tables.Number(self, f"{name}[{d}]") for d, n in enumerate(shape)
        ]
        formulas: list[Formula] = [{(column, None): 1} for column in range(shape[-1])]
        input = Input(self, place, sample, (*lengths[:-1],), (*range(len(shape) - 1),), set())
        return Rows(input, sample, formulas)

    def apply(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (rows := [each for each in leaves(args, kwargs) if type(each) is Rows]):
            return super().apply(name, function, *args, **kwargs)
        if len({(each.input.place, each.input.order) for each in rows}) > 1:
            raise Declined(COMBINES)
        if name in _SAME:
            result = self._cast(function, *args, **kwargs)
        elif name in ("view", "reshape"):
            result = _reshaped(function, *args, **kwargs)
        elif name in ("transpose", "permute") and (dims := _of_rows_alone(name, *args, **kwargs)):
            result = _reordered(args[0], dims)
        elif name in (*_DIMS, "getitem", "rearrange"):
            named = {key: pinned(value) for key, value in kwargs.items()}
            result = _moved(name, function, args[0], *pinned(args[1:]), **named)
        elif name == "addcmul" and len(args) == 3 and kwargs.keys() <= {"value"}:
            return args[0] + args[1] * args[2] * kwargs.get("value", 1)
        elif name in ("neg", "add", "sub", "mul", "div", "truediv") and not (kwargs or args[2:]):
            result = _computed(name, function, *args)
        else:
            raise Declined(f"it uses {name} on its input")
        self.operators += sum(each.sample is not rows[0].sample for each in leaves(result))
        return result

    def _cast(self, function: Any, x: Rows, /, *args: Any, **kwargs: Any) -> Rows:
        args, named = self.value(self.text(args)), self.value(self.text(tuple(kwargs.values())))
        sample = function(x.sample, *args, **dict(zip(kwargs, named, strict=True)))
        if sample.numel() * (1 + sample.is_complex()) != x.sample.numel() * (1 + x.is_complex()):
            raise Declined(NOT_LINEAR)  # a cast to complex numbers, or from them
        return Rows(x.input, sample, x.formulas)


def _reshaped(function: Any, x: Rows, *given: Any) -> Rows:
    shape, count = [*leaves(given)], len(x.lengths)
    columns = pinned(shape[count:])
    if len(shape) < count or torch.dtype in map(type, shape):
        raise Declined(_ROWS)
    for wanted, length in zip(shape, x.lengths, strict=False):
        if wanted != length and not (wanted == -1 and math.prod(columns) == math.prod(x.columns)):
            raise Declined(_ROWS)
    return Rows(x.input, function(x.sample, (*x.sample.shape[:count], *columns)), x.formulas)


def _of_rows_alone(name: str, x: Rows, *given: Any) -> list[int] | None:
    """The permutation, if it moves only leading dimensions."""
    dims, count = [int(dim) % x.ndim for dim in leaves(given)], len(x.lengths)
    if name == "transpose":
        dims = [sum(dims) - dim if dim in dims else dim for dim in range(x.ndim)]
    return dims if dims[count:] == [*range(count, x.ndim)] else None


def _reordered(x: Rows, dims: list[int]) -> Rows:
    order = tuple(x.input.order[dim] for dim in dims[: len(x.lengths)])
    return Rows(x.input._replace(order=order), x.sample.permute(dims), x.formulas)


def _moved(name: str, function: Any, given: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same operation on the numbers of the formulas shows where each of them goes."""
    parts: list[Rows] = [*leaves(given)]
    if {*map(type, parts)} != {Rows} or any(isinstance(v, Traced) for v in leaves(args, kwargs)):
        raise Declined(NOT_LINEAR)
    x, formulas, places = parts[0], list[Formula](), []
    stacks = name == "rearrange" and given is not x
    if stacks or _first_dim(name, x.ndim, args, kwargs) < len(x.lengths):
        raise Declined(_ROWS)
    for part in parts:
        places.append(part.places(len(formulas)))
        formulas += part.formulas
    samples, moved = (
        function(tensors[0] if given is x else tensors, *args, **kwargs)
        for tensors in ([part.sample for part in parts], places)
    )
    results = tuple(
        Rows(x.input, sample, [formulas[n] for n in numbers.flatten().tolist()])
        for sample, numbers in zip(leaves(samples), leaves(moved), strict=True)
    )
    return results[0] if isinstance(samples, Tensor) else results


def _first_dim(name: str, ndim: int, args: Any, kwargs: dict[str, Any]) -> int:
    """The operation leaves the dimensions before it alone."""
    if name == "getitem":
        index = list(args[0]) if type(args[0]) is tuple else [args[0]]
        if any(type(each) not in (int, slice, type(None), type(...)) for each in index):
            return 0
        if ... in index:
            at, count = index.index(...), ndim + 1 - sum(each is not None for each in index)
            index[at : at + 1] = [slice(None)] * count
        return next((dim for dim, each in enumerate(index) if each != slice(None)), ndim)
    if name == "rearrange":
        left, right = (re.findall(r"\(.*?\)|[^\s(]+", side) for side in args[0].split("->"))
        while left[:1] == right[:1] != [] and not left[0].startswith("("):
            del left[0], right[0]
        return 0 if "..." in "".join(left) else ndim - len(left)
    rank = ndim + (name in ("stack", "unsqueeze"))
    return min(int(dim) % rank for dim in leaves(_DIMS[name](*args, **kwargs)))


def _computed(name: str, function: Any, *given: Any) -> Rows:
    operands = pinned(given)
    x, *others = sorted(operands, key=lambda each: type(each) is not Rows)
    other = others[0] if others else -1
    if name == "mul" and type(other) is Table:
        samples = [x.sample if each is x else _few_rows(other, x) for each in operands]
        return Rows(x.input, function(*samples), _products(x, other))
    sample = function(*(each.sample if isinstance(each, Traced) else each for each in operands))
    if name in ("add", "sub") and type(other) is Rows and other.ndim == x.ndim:
        sign = 1 if name == "add" else -1
        pairs = _paired(x.places(), other.places())
        return Rows(
            x.input, sample, [_sum(x.formulas[a], other.formulas[b], sign) for a, b in pairs]
        )
    if name in ("add", "sub") or type(other) not in (int, float):
        raise Declined(NOT_LINEAR)
    if "div" in name and operands[0] is not x:
        raise Declined(NOT_LINEAR)
    scale = 1 / other if "div" in name else other
    return Rows(x.input, sample, [_sum({}, each, scale) for each in x.formulas])


def _paired(left: Tensor, right: Tensor) -> list[list[int]]:
    return torch.stack(torch.broadcast_tensors(left, right), -1).view(-1, 2).tolist()


def _sum(left: Formula, right: Formula, scale: float) -> Formula:
    return left | {term: left.get(term, 0) + scale * value for term, value in right.items()}


def _few_rows(table: Table, x: Rows) -> Tensor:
    """Its sample, cut to fit x's. The lines require it to broadcast as it does now."""
    leading = table.shape[: table.ndim - len(x.columns)]
    if not (x.columns and len(x.columns) <= table.ndim <= x.ndim):
        raise Declined("a table has no value for each column")
    for own, length in zip(leading[::-1], x.lengths[::-1], strict=False):
        if own != 1 and own != length:
            raise ValueError("the table has more rows than the input")
    return table.sample[(slice(2),) * len(leading)]


def _products(x: Rows, table: Table) -> list[Formula]:
    if table.is_complex() != x.is_complex():
        raise Declined(NOT_LINEAR)
    shape = pinned(table.shape[-len(x.columns) :])
    pairs = _paired(*(torch.arange(math.prod(each)).view(each) for each in (x.columns, shape)))
    flat, order = table.flatten(-len(shape)) if len(shape) > 1 else table, x.input.order
    if list(order) != sorted(order):  # the kernel takes the input as it was given
        flat = flat[(None,) * (len(order) + 1 - flat.ndim)]  # type: ignore[index]
        flat = flat.permute(*map(order.index, sorted(order)), -1)

    def times(place: int, factor: Table, column: int) -> Formula:
        if any(earlier for _, earlier in x.formulas[place]):
            raise Declined("it multiplies its input by one table after another")
        return {(n, (factor.text, column)): v for (n, _), v in x.formulas[place].items()}

    if not x.is_complex():
        return [times(place, flat, column) for place, column in pairs]
    real, imaginary = flat.real, flat.imag
    return [
        formula
        for place, column in pairs
        for formula in (
            _sum(times(2 * place, real, column), times(2 * place + 1, imaginary, column), -1),
            _sum(times(2 * place + 1, real, column), times(2 * place, imaginary, column), 1),
        )
    ]
