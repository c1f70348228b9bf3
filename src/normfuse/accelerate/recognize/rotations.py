"""Whether a function is a rotary embedding, for one sort of call, and how it makes its tables.

It runs once on stand-ins. Those for the tensors that it turns give each result's columns as
formulas, which must be the kernel's. Those for its other tensors give lines that make the tables.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate import foreign
from normfuse.accelerate.probe import running, tables
from normfuse.accelerate.probe.audit import Audit
from normfuse.accelerate.probe.columns import COMBINES, Rows, Trace
from normfuse.accelerate.probe.memo import Memo, Verdict
from normfuse.accelerate.probe.running import Declined
from normfuse.accelerate.probe.sandbox import Sandbox
from normfuse.accelerate.probe.tables import Number, Table
from normfuse.accelerate.recognize import turns
from normfuse.accelerate.recognize.turns import Turn

_MISFIT = "its tensors do not fit each other"
_MOST_SIZES, _SMALL = 4096, 1 << 20
_NO_MODULE = nn.Module()


class Layout(NamedTuple):
    """All about a tensor that a verdict rests on, other than its lengths."""

    dtype: torch.dtype
    shape: tuple[int, ...]  # with 2 for each greater length, and the real width. Positions have 2s
    order: tuple[int, ...]  # of the dimensions that are not 1, outermost first
    has_kernel: bool = True
    expanded: tuple[int, ...] = ()  # the dimensions with no stride

    def sample(self, shape: Sequence[int]) -> Tensor:
        order = [*(dim for dim in range(len(shape)) if dim not in self.order), *self.order]
        own = [1 if dim in self.expanded else length for dim, length in enumerate(shape)]
        x = torch.empty_permuted(own, order, dtype=self.dtype, device="cpu")
        return (x if x.is_floating_point() or x.is_complex() else x.zero_()).expand(shape)


class Arguments(NamedTuple):
    operands: tuple[Layout | None, ...]  # None for an integer that may change, such as an offset
    given: tuple[Hashable, ...]  # an operand as its `Slot`, a scalar or a list as a `Setting`
    keywords: tuple[str, ...]  # of the last of them
    device: torch.device = torch.device("cpu")
    autocast: torch.dtype | None = None
    default_dtype: torch.dtype = torch.float32


class Slot(NamedTuple):
    index: int  # type: ignore[assignment]


class Setting(NamedTuple):
    kind: type  # since 1, 1.0 and True are equal
    value: Any


class Misfit(str):
    """The reason, for a function that may be a rotation at other sizes."""

    sizes: tuple[Any, ...]


class Fits(dict[tuple[Any, ...], bool]):
    """By the shapes and the integers, of the operands and then the attributes:
    whether the function would do as it did.
    """

    def __init__(self, check: Callable[[Sequence[Any]], bool]) -> None:
        self._check = check

    def __missing__(self, sizes: tuple[Any, ...]) -> bool:
        if len(self) >= _MOST_SIZES:
            self.clear()
        self[sizes] = fits = running.isolated(lambda: self._check(sizes)) is True
        return fits


class Rotation(NamedTuple):
    # Takes the shapes of the turned operands, the others themselves, and then the attributes.
    tables: Callable[..., tuple[Tensor, ...]]
    turned: tuple[int, ...]  # places among the operands
    attributes: tuple[str, ...]  # the module's tensors and integers that it reads
    fits: Fits
    results: tuple[Turn, ...]
    single: bool  # whether the result is a tensor, and not a tuple
    operators: float  # that each kernel replaces


_rotations, _likelihoods = Memo[Rotation](), Memo[bool]()


def verdict(
    module: nn.Module | None, function: object, call: Arguments, sizes: Sequence[Any], attempt: int
) -> Verdict:
    """The rotation that a function or a method computes, or why there is none.

    Each attempt's verdict is that of the first sizes that it was asked for.
    """
    owner = _NO_MODULE if module is None else module
    return _rotations.get(owner, function, (call, attempt), lambda s, _: _probe(s, call, sizes))


def is_likely(
    module: nn.Module | None,
    function: object,
    known: tuple[Setting | None, ...],
    keywords: tuple[str, ...],
) -> bool:
    """Whether it is a rotation in any usual call, with tensors for the unknown arguments."""

    def probe(sandbox: Sandbox, _: object) -> bool:
        for call in _usual_calls(sandbox.module, known, keywords):
            with contextlib.suppress(Declined):
                return bool(_probe(sandbox, call, [x and x.shape for x in call.operands]))
        return False

    owner = _NO_MODULE if module is None else module
    return _likelihoods.get(owner, function, (known, keywords), probe).found is True


def _usual_calls(
    module: nn.Module, known: tuple[Setting | None, ...], keywords: tuple[str, ...]
) -> Iterator[Arguments]:
    """The last one, two or pair are the tables; or the module has them, and they tell the width."""

    def layout(ndim: int, width: int, dtype: torch.dtype = torch.float32) -> Layout:
        return Layout(dtype, (*(2,) * (ndim - 1), width), (*range(ndim),), not dtype.is_complex)

    lengths = {n for buffer in module.buffers(recurse=False) for n in buffer.shape[1:]}
    widths = sorted({n * halves // 2 for n in lengths for halves in (1, 2, 4) if 2 < n <= 512})
    forms: list[tuple[int, list[Layout], bool]] = [(width, [], False) for width in widths]
    for rank in (3, 2, 4):
        forms += [(8, [layout(rank, n)] * 2, paired) for n in (8, 4) for paired in (False, True)]
        forms += [(8, [layout(rank, n)], False) for n in (8, 16)]
        forms += [(8, [layout(rank, 4, torch.complex64)], False)]
    options = dict.fromkeys([(known, keywords), (known[: len(known) - len(keywords)], ())])
    for ndim, (width, own, paired), (given, names) in itertools.product((4, 3), forms, options):
        if (count := given.count(None) - len(own) + paired) > 0:
            places = [*map(Slot, range(count + len(own)))]
            slots = iter([*places[:count], tuple(places[count:])] if paired else places)
            operands = (*[layout(ndim, width)] * count, *own)
            yield Arguments(operands, tuple(each or next(slots) for each in given), names)


def _probe(sandbox: Sandbox, call: Arguments, sizes: Sequence[Any]) -> Rotation:
    """The first guess at the turned tensors that works. Else the most telling reason."""
    reasons = []
    for turned in _guesses(call.operands, sizes):
        try:
            return _traced(sandbox, call, sizes, turned)
        except Declined as reason:
            reasons.append(reason.args[0])
        except (AssertionError, IndexError, RuntimeError, ValueError):
            reasons.append(_MISFIT)
        except Exception:
            reasons.append(running.FAILED)
    vague = {_MISFIT: 1, running.FAILED: 2, COMBINES: 3}
    found = min(reasons, key=lambda each: vague.get(each, 0), default="no kernel takes its tensors")
    if _MISFIT in reasons and not isinstance(found, running.Effectful):
        (found := Misfit(found)).sizes = tuple(sizes)
    raise Declined(found)


def _guesses(operands: Sequence[Layout | None], sizes: Sequence[Any]) -> Iterator[tuple[int, ...]]:
    """Neighbours among those with most dimensions. Most first, since a table's sample is whole."""
    ranks = {n: len(each.shape) for n, each in enumerate(operands) if each and each.has_kernel}
    elements = {n: math.prod(sizes[n]) for n in ranks if ranks[n] == max(ranks.values())}
    for count in range(len(places := tuple(elements)), 0, -1):
        for turned in dict.fromkeys([places[:count], places[-count:]]):
            most = max(_SMALL, *(elements[n] for n in turned))
            if all(elements[n] < most for n in places if n not in turned):
                yield turned


def _samples(
    operands: Sequence[Layout | None], sizes: Sequence[Any], turned: Sequence[int]
) -> list[Any]:
    pairs = enumerate(zip(operands, sizes, strict=True))
    return [each.sample(size) if each and n not in turned else size for n, (each, size) in pairs]


def _traced(
    sandbox: Sandbox, call: Arguments, sizes: Sequence[Any], turned: tuple[int, ...]
) -> Rotation:
    trace, layouts, operands = Trace(call.device, call.autocast), [*call.operands], list[Any]()
    for layout, sample in zip(layouts, _samples(layouts, sizes, turned), strict=True):
        if layout and not isinstance(sample, Tensor):
            operands.append(trace.rows(sample, layout.sample(layout.shape)))
        else:
            operands.append((Table if layout else Number)(trace, trace.parameter(sample)))
    attributes: dict[str, Table | Number] = {}

    def substitute(path: str, value: Any) -> Table | Number:
        if isinstance(value, nn.Module):
            raise Declined(f"it uses the child {path}")
        if path not in attributes:
            layouts.append(layout := None if type(value) is int else Layout(value.dtype, (), ()))
            name = trace.parameter(layout.sample(value.shape) if layout else value)
            attributes[path] = (Table if layout else Number)(trace, name)
        return attributes[path]

    def filled(value: Any) -> Any:
        if type(value) is tuple:
            value = tuple(map(filled, value))
            sandbox.tuples[id(value)] = value
        elif type(value) is Setting:
            return tuple(map(filled, value.value)) if value.kind is list else value.value
        return operands[value.index] if type(value) is Slot else value

    make = sandbox.copy if sandbox.module is _NO_MODULE else sandbox.method
    function = make(Audit(frozenset()), substitute, _replacements(trace) | {int: substitute})
    given, count = filled(call.given), len(call.given) - len(call.keywords)
    result = function(*given[:count], **dict(zip(call.keywords, given[count:], strict=True)))
    results = result if type(result) is tuple else (result,)
    if not results or any(type(each) is not Rows for each in results):
        raise Declined("it returns more than turned tensors")
    made, written = list[Table](), trace.tables
    found = tuple(turns.turn(made, y) for y in results)
    maker, checker = trace.maker(made), trace.checker()

    fits = Fits(lambda sizes: checker(*_samples(layouts, sizes, turned)))
    operators = (trace.operators + written - trace.tables) / sum(len(t.parts) for t in found)
    return Rotation(maker, turned, (*attributes,), fits, found, result is not results, operators)


def _replacements(trace: Trace) -> dict[Any, Any]:
    def autocast(device_type: str = "", dtype: object = None, enabled: bool = True) -> Any:
        trace.autocast |= enabled
        return contextlib.nullcontext()

    # einops only reshapes, but through caches and handlers that a sandbox cannot follow.
    einops = vars(sys.modules.get("einops", SimpleNamespace()))
    functions = tables.FUNCTIONS | {einops[n]: n for n in ("rearrange", "repeat") if n in einops}
    found: dict[Any, Any] = {f: functools.partial(trace.apply, n, f) for f, n in functions.items()}
    routes = SimpleNamespace(get=lambda: None)
    return found | {torch.autocast: autocast, foreign.KERNEL_ROUTES: routes}
