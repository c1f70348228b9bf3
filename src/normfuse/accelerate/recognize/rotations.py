"""Which rotary embedding a helper computes, for one sort of call: the candidates, and the probe.

A helper takes tensors to turn, and two tables. It returns one tensor for each that it turned.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate import foreign
from normfuse.accelerate.probe import running
from normfuse.accelerate.probe.audit import AUTOCAST_QUERIES, CASTS, RESHAPES, Audit
from normfuse.accelerate.probe.memo import Memo, Verdict
from normfuse.accelerate.probe.running import Declined, distance, noise
from normfuse.accelerate.probe.sandbox import Sandbox, refuse_tensors
from normfuse.functional import rotary
from normfuse.ops.declaration import KERNEL_DTYPES

_ALLOWED = (
    (CASTS - {"tensor", "numel"})
    | AUTOCAST_QUERIES
    | RESHAPES
    | frozenset("add sub mul neg getitem unsqueeze cat concat stack".split())
    | frozenset("chunk split unbind repeat_interleave".split())
)
_ALONG_COLUMNS = {"chunk", "split", "unbind", "repeat_interleave"}
# For each distinct size of the call's leading dimensions, the probe's sizes in its two runs.
_SIZES = ((3, 7), (5, 3), (7, 2), (2, 5), (4, 6), (6, 4))
# From a table as it is given, to one with a value for each turned column.
_COLUMNS: dict[str, Callable[[Tensor], Tensor]] = {
    "as given": lambda t: t,
    "twice": lambda t: torch.cat([t, t], -1),
    "in pairs": lambda t: t.repeat_interleave(2, -1),
    "half, twice": lambda t: _COLUMNS["twice"](t[..., : t.shape[-1] // 2]),
    "half, in pairs": lambda t: _COLUMNS["in pairs"](t[..., : t.shape[-1] // 2]),
}
_NO_MODULE = nn.Module()


class Layout(NamedTuple):
    """All about a tensor that a helper could tell, other than the lengths of its dimensions."""

    dtype: torch.dtype
    lengths: tuple[int, ...]  # of the leading dimensions: equal numbers for equal sizes, -1 for 1
    width: int
    order: tuple[int, ...]  # of the dimensions, outermost first


class Arguments(NamedTuple):
    operands: tuple[Layout, ...]
    # The arguments and the keywords. A tensor is its `Slot`.
    args: tuple[Hashable, ...]
    kwargs: tuple[tuple[str, Hashable], ...]
    device: torch.device
    autocast: torch.dtype | None


class Slot(NamedTuple):
    index: int  # type: ignore[assignment]


class Rotation(NamedTuple):
    cos: int  # places among the call's tensors
    sin: int
    dims: tuple[int, ...]  # that the tables gain, to broadcast
    columns: str
    negated: bool  # whether it turns the other way
    interleaved: bool
    gathers: bool  # whether it takes neighbouring pairs, and returns them as halves
    # For each result: the place of its input, its dtype, and whether it is always contiguous.
    results: tuple[tuple[int, torch.dtype, bool], ...] = ()
    single: bool = False  # whether the result is a tensor, and not a tuple

    def tables_in(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.tables(tensors[self.cos], tensors[self.sin])

    def tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = map(_COLUMNS[self.columns], (cos, sin))
        for dim in self.dims:
            cos, sin = cos.unsqueeze(dim), sin.unsqueeze(dim)
        return cos, -sin if self.negated else sin

    def turned(self, x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        if self.gathers:
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return rotary(x, cos, sin, interleaved=self.interleaved, out_dtype=dtype)


_rotations = Memo[Rotation]()


def order_of(x: Tensor) -> tuple[int, ...]:
    dims = [dim for dim, size in enumerate(x.shape) if size > 1]
    return tuple(sorted(dims, key=x.stride().__getitem__, reverse=True))


def verdict(module: nn.Module | None, function: object, call: Arguments) -> Verdict:
    """The rotation that a function or a leaf module's forward computes, or why there is none."""
    return _rotations.get(_NO_MODULE if module is None else module, function, call, _probe)


def filled(value: object, tensors: Sequence[Any]) -> Any:
    """Arguments, with a tensor in each `Slot`."""
    if type(value) is Slot:
        return tensors[value.index]
    return tuple([filled(each, tensors) for each in value]) if type(value) is tuple else value


class _ColumnsOnly(Audit):
    """A helper may take columns apart, since the verdict holds for one width. Rows stay whole."""

    def leading_index(self, x: Tensor, index: object) -> Any:
        parts = index if type(index) is tuple else (index,)
        given = sum(part is not None for part in parts)
        if any(part is ... for part in parts) or given == x.ndim:
            return parts[:-1] if type(parts[-1]) in (slice, int) else parts
        return parts

    def __torch_function__(
        self, func: object, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if getattr(func, "__name__", "") in _ALONG_COLUMNS:
            part = result[0] if isinstance(result, tuple) else result
            if part.shape[: args[0].ndim - 2] != args[0].shape[: args[0].ndim - 2]:
                raise Declined("it takes a part of a tensor")
        return result


def _probe(sandbox: Sandbox, call: Arguments) -> Rotation:
    """The rotation that gives the helper's results and gradients, at two sets of lengths."""
    widest = max(operand.width for operand in call.operands)
    if max(n for each in call.operands for n in (0, *each.lengths)) >= len(_SIZES):
        raise Declined("its tensors have unrelated shapes")
    audit = _ColumnsOnly(_ALLOWED, lambda x, dim: dim == x.ndim - 1 and x.shape[dim] <= widest)
    make = sandbox.copy if sandbox.module is _NO_MODULE else sandbox.method
    helper = make(audit, refuse_tensors, {foreign.KERNEL_ROUTES: SimpleNamespace(get=lambda: None)})

    def run(tensors: list[Tensor], autocast: torch.dtype | None) -> Any:
        args, kwargs = filled((call.args, call.kwargs), tensors)
        with (
            running.unchanged(*tensors),
            torch.autocast(call.device.type, autocast, bool(autocast)),
        ):
            with audit:
                result = helper(*args, **dict(kwargs))
        results = result if type(result) is tuple else (result,)
        if not results or not all(type(y) is Tensor and y.dtype in KERNEL_DTYPES for y in results):
            raise Declined("it returns more than turned tensors")
        return results, type(result) is Tensor

    # In float32 first, where no small difference can pass for rounding.
    tensors = [_sample(each, 0, n, call.device).float() for n, each in enumerate(call.operands)]
    exact, single = run(tensors, None)
    for rotation, places in _candidates(tensors, exact):
        if _agrees(rotation, places, tensors, exact):
            break
    else:
        raise Declined("it is no rotary embedding that the kernel computes")

    tensors = [_sample(each, 1, n, call.device) for n, each in enumerate(call.operands)]
    inputs = [tensors[place].requires_grad_() for place in places]
    results, _ = run(tensors, call.autocast)
    if len(results) != len(places) or not _agrees(rotation, places, tensors, results):
        raise Declined("it depends on the dtypes or the lengths")
    forms = []
    for place, x, y in zip(places, inputs, results, strict=True):
        ours, dy = rotation.turned(x, *rotation.tables_in(tensors), y.dtype), noise(*y.shape).to(y)
        pair = [running.gradients(each, [x], dy)[0] for each in (ours, y)]
        if distance(*pair) > _tolerance(*tensors, y):
            raise Declined("its gradients differ from the rotation's")
        if order_of(y) != order_of(ours) and not y.is_contiguous():
            raise Declined("its result has other strides")
        forms.append((place, y.dtype, y.is_contiguous()))
    return rotation._replace(results=tuple(forms), single=single)


def _sample(operand: Layout, run: int, seed: int, device: torch.device) -> Tensor:
    shape = [*(1 if n < 0 else _SIZES[n][run] for n in operand.lengths), operand.width]
    order = [*(dim for dim in range(len(shape)) if dim not in operand.order), *operand.order]
    x = torch.empty_permuted(shape, order, dtype=operand.dtype, device=device)
    return x.copy_(noise(*shape, seed=seed + 1))


def _candidates(
    tensors: list[Tensor], results: Sequence[Tensor]
) -> Iterator[tuple[Rotation, list[int]]]:
    """Each with the places of the results' inputs, which are all but the tables, in order."""
    for cos, sin in itertools.permutations(range(len(tensors))[::-1], 2):
        places = [place for place in range(len(tensors)) if place not in (cos, sin)]
        if [tensors[place].shape for place in places] != [y.shape for y in results]:
            continue
        rank, own = results[0].ndim - 1, tensors[cos].ndim - 1
        for (interleaved, gathers), negated, columns, dims in itertools.product(
            ((False, False), (True, False), (False, True)),
            (False, True),
            _COLUMNS,
            itertools.combinations(range(rank), max(rank - own, 0)),
        ):
            yield Rotation(cos, sin, dims, columns, negated, interleaved, gathers), places


def _agrees(
    rotation: Rotation, places: list[int], tensors: list[Tensor], results: Sequence[Tensor]
) -> bool:
    try:
        cos, sin = rotation.tables_in(tensors)
        return all(
            distance(rotation.turned(tensors[place], cos, sin, y.dtype), y)
            <= _tolerance(*tensors, y)
            for place, y in zip(places, results, strict=True)
        )
    except (IndexError, RuntimeError, ValueError):  # the tables do not fit in this way
        return False


def _tolerance(*tensors: Tensor) -> float:
    return 2 * max(torch.finfo(each.dtype).eps for each in tensors)
