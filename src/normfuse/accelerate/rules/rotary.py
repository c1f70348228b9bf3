"""The call of a rotary helper, as one kernel for each tensor, with any norm that is waiting.

q, k = apply_rotary(q, k, cos, sin)     q, k = rotary(q, cos, sin), rotary(k, cos, sin)
"""

import ast
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import nn

from normfuse.accelerate import foreign
from normfuse.accelerate.plan import sites
from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import UNKNOWN, Value
from normfuse.accelerate.plan.planning import CPU, Dense, Operand, Plan
from normfuse.accelerate.probe import code, stock
from normfuse.accelerate.probe.sandbox import SCALARS
from normfuse.accelerate.recognize import children, rotations
from normfuse.accelerate.recognize.rotations import Arguments, Layout, Rotation, Slot
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Effect, Match
from normfuse.accelerate.rules import expressions
from normfuse.accelerate.rules.norm import Normed
from normfuse.ops.rotary import MOST_DIMENSIONS, WIDEST, Rotary, RotaryNorm

KIND = "rotary"
_JOINS = {"cat", "concat", "stack", "view_as_complex"}
_TURN = Work(7, 0.5)  # two slices, a negation, a concatenation, two products and a sum


class _Unusual(Exception):
    """Why the helper is called."""


def _helper(
    keywords: Sequence[str], is_named: bool, plan: Plan, helper: Value, *given: Operand
) -> Value:
    """`is_named` says whether its name tells of a rotary embedding, so that a miss is reported."""
    try:
        if plan.wants(KIND):
            return (_rehearsed if plan.assumed else _fused)(plan, helper, given, keywords)
    except _Unusual as reason:
        plan.left(KIND if is_named else None, f"of its rotary helper, {reason}", for_good=True)
    values, count = [*map(plan.value, given)], len(given) - len(keywords)
    call: list[object] = [helper, *values[:count]]
    if plan.holds("{}", plan.waiting, assumed=False):
        call = [*sites.announcing(plan, None, None), *call]
    return plan.call(*call, **dict(zip(keywords, values[count:], strict=True)))


def _fused(plan: Plan, helper: Value, given: Sequence[Operand], keywords: Sequence[str]) -> Value:
    operands: list[Normed | Dense] = []
    slots = [_slot(plan, each, operands) for each in given]
    tensors = [x.viewed if isinstance(x, Normed) else x for x in operands]
    if len(tensors) < 3 or len({x.device for x in tensors}) > 1:
        raise _Unusual("no kernel takes its tensors")
    sizes: list[Value] = []
    dtypes = [x.facts.dtype if isinstance(x, Normed) else x.dtype for x in operands]
    layouts = tuple(
        _layout(plan, x, dtype, sizes) for x, dtype in zip(tensors, dtypes, strict=True)
    )
    arguments = _arguments(layouts, slots, keywords, tensors[0].device, plan.autocast(tensors[0]))
    rotation = _rotation(plan, helper, arguments)
    cos, sin = (_real(plan, operands[place]).value for place in (rotation.cos, rotation.sin))
    if plan.trains(cos, sin):
        raise _Unusual("its tables need gradients")
    for place, _, contiguous in rotation.results:  # the kernel's results have dense rows
        if not (contiguous or plan.holds("{}.stride(-1) == 1", tensors[place].value)):
            raise _Unusual("its result would have other strides")
    if not plan.pays(KIND, tensors[rotation.results[0][0]], _TURN):
        raise _Unusual("its tensors are too small")
    plan.fused(KIND)
    tables = _tables(plan, rotation, cos, sin, layouts[rotation.cos])
    results = []
    for place, dtype, contiguous in rotation.results:
        y = _turned(plan, rotation, operands[place], tables, dtype)
        is_sorted = list(order := layouts[place].order) == sorted(order)
        results.append(plan.expression("{}.contiguous()", y) if contiguous and not is_sorted else y)
    return (
        results[0] if rotation.single else plan.expression(f"({'{}, ' * len(results)})", *results)
    )


def _real(plan: Plan, x: Normed | Dense) -> Dense:
    return plan.real(x) if isinstance(x, Normed) else x  # type: ignore[return-value]


def _turned(
    plan: Plan, rotation: Rotation, x: Normed | Dense, tables: Sequence[Value], dtype: torch.dtype
) -> Value:
    if rotation.gathers:
        return plan.call(rotation.turned, _real(plan, x).value, *tables, dtype)
    if isinstance(x, Dense):
        return plan.run(plan.kernel(Rotary, (rotation.interleaved, dtype), x), x.value, *tables)
    norm = x.norm
    norm.note(plan)
    options = rotation.interleaved, norm.formula.center, norm.formula.eps, *norm.options, dtype
    kernel = plan.kernel(RotaryNorm, options, x.viewed)
    return plan.run(kernel, plan.saved(x.viewed), *tables, norm.weight, norm.bias)


def _tables(plan: Plan, rotation: Rotation, cos: Value, sin: Value, like: Layout) -> list[Value]:
    if rotation.columns != "as given" or rotation.negated:
        both = plan.once(plan.call(rotation.tables, cos, sin))
        return [plan.expression("{}[{}]", both, place) for place in (0, 1)]
    # Broadcasting adds dimensions before the first that has a length.
    leading = len([*itertools.takewhile((-1).__eq__, like.lengths)])
    if all(dim <= leading + count for count, dim in enumerate(rotation.dims)):
        return [cos, sin]
    added = "".join(f".unsqueeze({dim})" for dim in rotation.dims)
    return [plan.once(plan.expression("{}" + added, table)) for table in (cos, sin)]


def _slot(plan: Plan, x: Operand, operands: list[Normed | Dense]) -> Hashable:
    """Moves the tensors among the arguments to `operands`, where norms may stay undone."""
    if isinstance(x, Normed) and _folds(plan, x):
        operands.append(x)
    elif dense := plan.dense(x):
        operands.append(dense)
    elif (kind := plan.fixed("type({})", x)) is tuple:
        items = (plan.let("{}[{}]", x, place) for place in range(plan.fixed("len({})", x)))
        return tuple([_slot(plan, each, operands) for each in items])
    elif issubclass(kind, SCALARS):
        setting: Hashable = plan.fixed("{}", x)
        return setting
    else:
        raise _Unusual("it takes more than settings, and tensors that have kernels")
    return Slot(len(operands) - 1)


def _folds(plan: Plan, x: Normed) -> bool:
    """Whether it is a norm whose result would have its input's order of strides."""
    if not x.norm.joins:
        return False
    last = x.norm.formula.layout == "input"
    return plan.in_order(x.input) or (last and plan.holds("{}.stride(-1) == 1", x.input.value))


def _layout(plan: Plan, x: Dense, dtype: torch.dtype, sizes: list[Value]) -> Layout:
    """`sizes` has the distinct lengths of the tensors before it."""
    width, strides = plan.fixed("{}[-1]", x.shape), plan.let("{}.stride()", x.value)
    if x.ndim > MOST_DIMENSIONS or width > WIDEST or plan.holds("0 in {}", strides):
        raise _Unusual("no kernel takes its tensors")
    lengths = []
    for dim in range(x.ndim - 1):
        if plan.holds(f"{{}}[{dim}] == 1", x.shape):
            lengths.append(-1)
            continue
        same = (
            n for n, size in enumerate(sizes) if plan.holds(f"{{}}[{dim}] == {{}}", x.shape, size)
        )
        lengths.append(next(same, len(sizes)))
        sizes += [plan.let(f"{{}}[{dim}]", x.shape)] * (lengths[-1] == len(sizes))
    order = rotations.order_of(plan.peek(x.value))
    for outer, inner in itertools.pairwise(order):
        plan.holds(f"{{0}}[{outer}] {'>=' if outer < inner else '>'} {{0}}[{inner}]", strides)
    return Layout(dtype, tuple(lengths), width, order)


def _arguments(
    layouts: tuple[Layout, ...],
    slots: Sequence[Hashable],
    keywords: Sequence[str],
    device: torch.device,
    autocast: torch.dtype | None,
) -> Arguments:
    count = len(slots) - len(keywords)
    named = tuple(zip(keywords, slots[count:], strict=True))
    return Arguments(layouts, tuple(slots[:count]), named, device, autocast)


def _rotation(plan: Plan, helper: Value, arguments: Arguments) -> Rotation:
    child = children.child(plan, helper)
    if child is not None:
        own: children.Child | None = child
        if routes := child.forward.__globals__.get(foreign.KERNEL_ROUTES):
            own = children.child(
                plan, plan.let("{}({}, {})", foreign.routed_helper, helper, routes)
            )
        if not all(
            m and m.kind is child.kind and m.is_plain and children.is_leaf(plan, m)
            for m in (child, own)
        ):
            raise _Unusual("it has a hook, or a kernel of its own")
        verdict = rotations.verdict(plan.peek(helper), child.forward, arguments)
    elif type(plan.peek(helper)) is FunctionType:
        verdict = rotations.verdict(None, plan.fixed("{}", helper), arguments)
    else:
        raise _Unusual("it is no function")
    children.guarded(plan, child, verdict)
    if not isinstance(found := verdict.found, Rotation):
        raise _Unusual(found)
    return found


def _rehearsed(
    plan: Plan, helper: Value, given: Sequence[Operand], keywords: Sequence[str]
) -> Value:
    known = [UNKNOWN if not isinstance(x, Value) else plan.peek(x) for x in given]
    reasons = []
    for layouts, slots in _likely(
        [each if isinstance(each, SCALARS) else UNKNOWN for each in known]
    ):
        try:
            _rotation(plan, helper, _arguments(layouts, slots, keywords, CPU, None))
        except _Unusual as reason:
            reasons.append(reason)
        else:
            plan.fused(KIND)
            return plan.call(helper)
    raise reasons[0] if reasons else _Unusual("it takes no two tables")


def _likely(known: Sequence[Any]) -> Iterator[tuple[tuple[Layout, ...], list[Hashable]]]:
    """Calls with tensors for the unknown arguments. The last two, or a pair, are the tables."""

    def layout(ndim: int, width: int) -> Layout:
        return Layout(torch.float32, (0,) * (ndim - 1), width, tuple(range(ndim)))

    for rank, width, paired, ndim in itertools.product((3, 2, 4), (8, 4), (False, True), (4, 3)):
        if (count := sum(each is UNKNOWN for each in known) - 2 + paired) > 0:
            *turned, cos, sin = map(Slot, range(count + 2))
            slots = iter([*turned, (cos, sin)] if paired else [*turned, cos, sin])
            layouts = (*[layout(ndim, 8)] * count, *[layout(rank, width)] * 2)
            yield layouts, [next(slots) if each is UNKNOWN else each for each in known]


def _code(value: object) -> FunctionType | None:
    value = type(value).forward if isinstance(value, nn.Module) else value
    return value if type(value) is FunctionType and not stock.is_torchs(value) else None


@functools.lru_cache(maxsize=1024)
def _joins_columns(function: FunctionType, depth: int = 2) -> bool:
    """Whether it, or a function that it names, puts tensors side by side, as turning must."""
    inner = filter(None, (_code(value) for _, value in code.named(function))) if depth else ()
    return not _JOINS.isdisjoint(code.names(function)) or any(
        _joins_columns(f, depth - 1) for f in inner
    )


def match(node: ast.expr, body: Body) -> Match | None:
    match node:
        case ast.Call(ast.Name(id=name) as helper, [_, *_]) if name not in body.locals:
            written, function = (
                expressions.written_out(node),
                _code(body.function.__globals__.get(name)),
            )
            if written and len(written[0]) > 1 and function and _joins_columns(function):
                is_named = "rotary" in name.lower() or "rope" in name.lower()
                decide = functools.partial(_helper, written[1], is_named)
                return Match(
                    KIND, decide, [helper, *written[0]], written[0], Effect.ANNOUNCED, False
                )
    return None
