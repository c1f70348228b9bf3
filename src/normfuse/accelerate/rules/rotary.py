"""The call of a rotary embedding, as one kernel for each tensor, with any norm that is waiting.

q, k = apply_rotary(q, k, cos, sin)     q, k = rotary(q, cos, sin), rotary(k, cos, sin)
q = self.rope(q, positions)             q = rotary(q, *tables(self.rope.cache, positions))
"""

import ast
import functools
import itertools
from collections.abc import Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from normfuse.accelerate import foreign
from normfuse.accelerate.plan import sites
from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import UNKNOWN, Value
from normfuse.accelerate.plan.planning import TOO_SMALL, Dense, Facts, Operand, Plan
from normfuse.accelerate.probe import code
from normfuse.accelerate.probe.sandbox import SCALARS
from normfuse.accelerate.recognize import children, rotations, turns
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.children import Child
from normfuse.accelerate.recognize.rotations import (
    Arguments,
    Layout,
    Misfit,
    Rotation,
    Setting,
    Slot,
)
from normfuse.accelerate.recognize.turns import Turn
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Effect, Match
from normfuse.accelerate.rules import delegates, expressions, rotary_hints
from normfuse.accelerate.rules.norm import Normed
from normfuse.accelerate.rules.rotary_hints import Hint
from normfuse.ops.rotary import MOST_DIMENSIONS, WIDEST, Rotary, RotaryNorm
from normfuse.runtime.watchers import PLAIN

KIND = "rotary"
UNTIL_CALLED = "only a call can show whether the kernel computes it, and there has been none"
_NANOSECONDS = 0.5
_ATTEMPTS = 4  # ways through a function that its lengths can choose between
_MOST_SETTING = 4  # a larger integer may be an offset, which changes with each call

_Operand = Normed | Dense | Value


class _Unusual(Exception):
    """Why the function is called."""


class _Target(NamedTuple):
    function: Any
    module: Child | None  # whose method or forward it is
    owner: Any  # that module's class
    is_plain: bool = True


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if callee.role != "other":
        return None
    return _decided(plan, Hint(), callee.value, [x, *callee.arguments], callee.keywords)


def _site(hint: Hint, keywords: Sequence[str], plan: Plan, callee: Value, *given: Operand) -> Any:
    if found := _decided(plan, hint, callee, given, keywords):
        return found
    callee = delegates.of_method(hint.owner, False, plan, callee) if hint.owner else callee
    if not isinstance(callee, Value):  # in a rehearsal
        return callee
    values, count = [*map(plan.value, given)], len(given) - len(keywords)
    call: list[object] = [callee, *values[:count]]
    if plan.holds("{}", plan.waiting, assumed=False):
        call = [*sites.announcing(plan, None, None), *call]
    return plan.call(*call, **dict(zip(keywords, values[count:], strict=True)))


def _decided(
    plan: Plan, hint: Hint, callee: Value, given: Sequence[Operand], keywords: Sequence[str]
) -> Value | None:
    if hint.is_named and hint.is_for_both and plan.peek(callee) is UNKNOWN:  # in a rehearsal
        plan.left(KIND, UNTIL_CALLED)
    if not plan.wants(KIND) or (target := _target(plan, hint, callee)) is None:
        return None
    is_likely, is_reported = rotary_hints.judged(hint, target.function, target.owner)
    if not is_likely:
        return None
    try:
        if not target.is_plain:
            raise _Unusual("it has a hook, or a kernel of its own")
        # A recomputation would find other state than the forward did, and decide otherwise.
        if target.owner and code.keeps_state(target.function, target.owner):
            raise _Unusual("it changes its module's attributes")
        if not plan.assumed:
            return _fused(plan, target, given, keywords)
        if _is_likely(plan, target, given, keywords):
            plan.fused(KIND)
            return plan.call(callee)
        plan.left(KIND if is_reported else None, UNTIL_CALLED)
    except _Unusual as reason:
        text = f"its rotary embedding is called, because {reason}"
        plan.left(KIND if is_reported else None, text, for_good=bool(plan.assumed))
    return None


def _target(plan: Plan, hint: Hint, callee: Value) -> _Target | None:
    if (child := children.child(plan, callee)) is not None:
        if not children.is_leaf(plan, child):
            return None
        own: Child | None = child
        if routes := child.forward.__globals__.get(foreign.KERNEL_ROUTES):
            own = children.child(
                plan, plan.let("{}({}, {})", foreign.routed_helper, callee, routes)
            )
        is_plain = all(m and m.kind is child.kind and m.is_plain for m in (child, own))
        return _Target(child.forward, child, child.kind, is_plain)
    if type(plan.peek(callee)) is MethodType:
        child = children.child(plan, plan.let("{}.__self__", callee))
        if child is None:
            return None
        callee = plan.let("{}.__func__", callee)
    if not plan.holds("type({}) is {}", callee, FunctionType, assumed=False):
        return None
    # A function that is made anew for each call must not make each call a miss, or be kept.
    plan.fixed("{}.__code__", callee)
    found = _Target(function := plan.peek(callee), child, child and child.kind)
    if "<locals>" in function.__qualname__ and not (child or hint.is_global):
        return None
    if code.holds_state(function) or not rotary_hints.judged(hint, function, found.owner)[0]:
        return None
    plan.fixed("{}", callee)
    return found


def _fused(plan: Plan, target: _Target, given: Sequence[Operand], keywords: Sequence[str]) -> Value:
    operands: list[_Operand] = []
    slots = [_slot(plan, each, operands) for each in given]
    if (first := next((x for x in map(_viewed, operands) if isinstance(x, Dense)), None)) is None:
        raise _Unusual("no kernel takes its tensors")
    layouts, sizes = zip(*(_described(plan, x, first) for x in operands), strict=True)
    autocast, default = plan.autocast(first), plan.fixed("{}()", torch.get_default_dtype)
    call = Arguments(layouts, tuple(slots), tuple(keywords), first.device, autocast, default)
    rotation, attributes = _rotation(plan, target, call, sizes)
    inputs = [
        size if place in rotation.turned else _computed(plan, x)
        for place, (x, size) in enumerate(zip(operands, sizes, strict=True))
    ]
    own = [each for each in attributes if type(plan.peek(each)) is not int]
    for each in own:
        if not (_is_usable(plan, each, first) and plan.holds("{}.is_contiguous()", each)):
            raise _Unusual("no kernel takes its tensors")
    tensors = [x for n, x in enumerate(inputs) if layouts[n] and n not in rotation.turned]
    if plan.trains(*tensors, *own):
        raise _Unusual("its tables need gradients, which the kernel does not give")
    turned: list[Any] = [operands[turn.place] for turn in rotation.results]
    given_whole = [x.value for n in rotation.turned if isinstance(x := operands[n], Dense)]
    if any(plan.holds("{} is {}", *pair) for pair in itertools.combinations(given_whole, 2)):
        raise _Unusual("it is given one tensor twice")  # and the probe had two stand-ins
    for turn, x in zip(rotation.results, turned, strict=True):  # the kernel's rows are dense
        if not (turn.contiguous or plan.holds("{}.stride(-1) == 1", _viewed(x).value)):
            raise _Unusual("its result would have other strides")
    if not plan.pays(KIND, _viewed(turned[0]), Work(rotation.operators, _NANOSECONDS)):
        raise _Unusual(TOO_SMALL)
    turned = [
        plan.real(x) if isinstance(x, Normed) and not turn.is_one_kernel else x
        for turn, x in zip(rotation.results, turned, strict=True)
    ]
    plan.fused(KIND)
    tables, results = plan.once(plan.call(rotation.tables, *inputs, *attributes)), []
    for turn, x in zip(rotation.results, turned, strict=True):
        y, order = _turned(plan, turn, x, tables), layouts[turn.place].order
        is_sorted = list(order) == sorted(order) and turn.is_one_kernel
        results.append(
            plan.expression("{}.contiguous()", y) if turn.contiguous and not is_sorted else y
        )
    return (
        results[0] if rotation.single else plan.expression(f"({'{}, ' * len(results)})", *results)
    )


def _viewed(x: _Operand) -> Any:
    return x.viewed if isinstance(x, Normed) else x


def _computed(plan: Plan, x: _Operand) -> Value:
    return x.value if isinstance(x, Dense) else plan.real(x)


def _turned(plan: Plan, turn: Turn, x: Normed | Dense, tables: Value) -> Value:
    if not turn.is_one_kernel:
        return plan.call(turn, _computed(plan, x), tables)
    ((_, interleaved, at),) = turn.parts
    cos, sin = (plan.expression("{}[{}]", tables, (at or 0) + n) for n in (0, 1))
    if isinstance(x, Dense):
        return plan.run(plan.kernel(Rotary, (interleaved, turn.dtype), x), x.value, cos, sin)
    norm = x.norm
    norm.note(plan)
    options = interleaved, norm.formula.center, norm.formula.eps, *norm.options, turn.dtype
    kernel = plan.kernel(RotaryNorm, options, x.viewed)
    return plan.run(kernel, plan.saved(x.viewed), cos, sin, norm.weight, norm.bias)


def _slot(plan: Plan, x: Any, operands: list[_Operand]) -> Hashable:
    """Moves tensors and offsets from the arguments to `operands`, where norms may stay undone."""
    if isinstance(x, Normed) and _folds(plan, x):
        operands.append(x)
    elif dense := plan.dense(x):
        operands.append(dense)
    elif (kind := plan.fixed("type({})", x)) in (tuple, list):
        items = (plan.let("{}[{}]", x, place) for place in range(plan.fixed("len({})", x)))
        slots = tuple([_slot(plan, each, operands) for each in items])
        return slots if kind is tuple else Setting(list, slots)
    elif kind in PLAIN or (kind is int and plan.holds("abs({}) > {}", x, _MOST_SETTING)):
        operands.append(x)
    elif issubclass(kind, SCALARS):
        return Setting(kind, plan.fixed("{}", x))
    else:
        raise _Unusual(f"it takes a {kind.__name__}")
    return Slot(len(operands) - 1)


def _folds(plan: Plan, x: Normed) -> bool:
    """Whether it is a norm whose result would have its input's order of strides."""
    if not x.norm.joins:
        return False
    last = x.norm.formula.layout == "input"
    return plan.in_order(x.input) or (last and plan.holds("{}.stride(-1) == 1", x.input.value))


def _is_usable(plan: Plan, x: Value, beside: Facts) -> bool:
    question = "type({0}) in {1} and {0}.layout is {2} and not ({0}.is_nested or {0}.is_neg())"
    return plan.holds(question + " and {0}.device == {3}", x, PLAIN, torch.strided, beside.device)


def _described(plan: Plan, operand: _Operand, first: Dense) -> tuple[Layout | None, Value]:
    """Its layout and its shape; or for an integer, None and itself."""
    if isinstance(x := _viewed(operand), Value):
        if type(plan.peek(x)) is int:
            return None, x
        if not _is_usable(plan, x, first):
            raise _Unusual("no kernel takes its tensors")
        dtype, ndim = plan.fixed("{}.dtype", x), plan.fixed("{}.ndim", x)
        has_kernel, x = False, Dense(plan.let("{}.shape", x), dtype, ndim, first.device, x)
    else:
        dtype = operand.facts.dtype if isinstance(operand, Normed) else x.dtype
        has_kernel = 1 < x.ndim <= MOST_DIMENSIONS
    if x.ndim < 2 or not (dtype.is_floating_point or dtype.is_complex):  # such as positions
        if x.ndim > 1 and not plan.holds("{0}.is_contiguous() or {1}({0})", x.value, _is_ordered):
            raise _Unusual("its positions are permuted in memory")  # and so would its tables be
        layout = Layout(dtype, (2,) * x.ndim, (), False)
    else:
        width, strides = plan.fixed("{}[-1]", x.shape), plan.let("{}.stride()", x.value)
        dims = range(x.ndim) if plan.holds("0 in {}", strides) else ()
        expanded = tuple(dim for dim in dims if plan.holds(f"{{}}[{dim}] == 0", strides))
        shape = [2 - plan.holds(f"{{}}[{dim}] == 1", x.shape) for dim in range(x.ndim - 1)]
        order = tuple(dim for dim in turns.order_of(plan.peek(x.value)) if dim not in expanded)
        for outer, inner in itertools.pairwise(order):
            plan.holds(f"{{0}}[{outer}] {'>=' if outer < inner else '>'} {{0}}[{inner}]", strides)
        has_kernel = has_kernel and width <= WIDEST and not expanded
        layout = Layout(dtype, (*shape, width), order, has_kernel, expanded)
    if x.device != first.device:
        raise _Unusual("its tensors are on several devices")
    return layout, x.shape


def _is_ordered(x: torch.Tensor) -> bool:
    order = [dim for dim in turns.order_of(x) if x.stride(dim)]
    return order == sorted(order)


def _rotation(
    plan: Plan, target: _Target, call: Arguments, sizes: Sequence[Any]
) -> tuple[Rotation, list[Value]]:
    """And the module's tensors and integers that it reads."""
    module, live = target.module and plan.peek(target.module.value), [*map(plan.peek, sizes)]
    key = "{}, " * len(sizes)
    for attempt in range(_ATTEMPTS):
        verdict = rotations.verdict(module, target.function, call, live, attempt)
        tensors = children.guarded(plan, target.module, verdict)
        if isinstance(found := verdict.found, Rotation):
            own = {path: tensors.get(path) or _at(plan, target, path) for path in found.attributes}
            if all(plan.holds("type({}) is int", own[path]) for path in own.keys() - tensors):
                more = [plan.let("{}.shape", x) if p in tensors else x for p, x in own.items()]
                if plan.holds(f"{{}}[{key}{'{}, ' * len(more)}]", found.fits, *sizes, *more):
                    return found, [*own.values()]
        elif type(found) is not Misfit or plan.holds(f"{{}} == ({key})", found.sizes, *sizes):
            break
    raise _Unusual(found if isinstance(found, str) else "what it does depends on the lengths")


def _at(plan: Plan, target: _Target, path: str) -> Value:
    value = target.module and target.module.value
    for name in path.split("."):
        value = plan.let("getattr({}, {}, None)", value, name)
    return plan.let("{}", value)


def _is_likely(
    plan: Plan, target: _Target, given: Sequence[Operand], keywords: Sequence[str]
) -> bool:
    known = [plan.peek(x) if isinstance(x, Value) else UNKNOWN for x in given]
    settings = [Setting(type(x), x) if isinstance(x, SCALARS) else None for x in known]
    module = target.module and plan.peek(target.module.value)
    return rotations.is_likely(module, target.function, tuple(settings), tuple(keywords))


def match(node: ast.expr, body: Body) -> Match | None:
    if not isinstance(node, ast.Call) or not (written := expressions.written_out(node)):
        return None
    if not (hint := rotary_hints.of(node, body)):
        return None
    arguments, keywords = written
    decide = functools.partial(_site, hint, keywords)
    return Match(KIND, decide, [node.func, *arguments], arguments, Effect.ANNOUNCED, False)
