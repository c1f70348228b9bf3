"""A norm at a call site: a leaf, a module that wraps one, or one of torch's functions."""

from collections.abc import Sequence
from dataclasses import replace

from normfuse.accelerate.plan.guards import UNKNOWN, Value
from normfuse.accelerate.plan.planning import Dense, Facts, Plan
from normfuse.accelerate.recognize import callees, children, group_norms, norms
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.group_norms import Groups
from normfuse.accelerate.recognize.norms import KINDS, Norm

# By kind: torch's function, and its parameters after the input with their defaults.
_AFFINE = {"weight": None, "bias": None, "eps": 1e-5}
_FUNCTIONS = {
    KINDS[True]: (norms.FUNCTIONS[True], {"normalized_shape": None, **_AFFINE}),
    KINDS[False]: (norms.FUNCTIONS[False], dict.fromkeys(("normalized_shape", "weight", "eps"))),
    group_norms.KIND: (group_norms.FUNCTION, {"num_groups": None, **_AFFINE}),
}
NAMES = tuple(_FUNCTIONS)
_KINDS = {id(function): kind for kind, (function, _) in _FUNCTIONS.items()}
_USUAL = {"normalized_shape": (24,), "num_groups": 1, "eps": 1e-5}  # for a rehearsal
_shapes, _MOST_SHAPES = set[tuple[int, ...]](), 32


def callee(plan: Plan, value: Value, arguments: Sequence[Value], keywords: Sequence[str]) -> Callee:
    """`callees.callee`, which knows only leaves for norms."""
    found = callees.callee(plan, value, arguments, keywords)
    if found.role != "other":
        return found
    if (child := found.child) is None:
        kind = _kind(plan, found)
        return replace(found, role="norm", is_plain=True) if kind in KINDS.values() else found
    if arguments or children.is_leaf(plan, child) or not norms.is_likely(plan, child):
        return found
    return replace(found, role="norm", is_plain=child.is_plain)


def norm(plan: Plan, callee: Callee, x: Facts) -> Norm | None:
    if not callee.plays("norm"):
        return None
    if callee.child:
        return norms.norm(plan, callee.child, x)
    kind = _kind(plan, callee) or ""
    if (given := _arguments(plan, callee, kind)) is None:
        return None
    shape, is_bare = (
        given["normalized_shape"],
        plan.holds("{} is None", given["weight"], assumed=False),
    )
    if is_bare and not (plan.assumed or plan.holds("{}({})", _is_usual, shape)):
        plan.left(kind, "its normalized_shape keeps changing")
        return None
    found = norms.torchs(plan, given, x, center=kind == KINDS[True])
    return found and found._replace(mark=plan.mark if plan.wants(kind) else None, is_inline=True)


def is_group_norm(plan: Plan, callee: Callee) -> bool:
    if child := callee.child:
        return child.is_plain and child.forward is group_norms.FORWARD and not callee.arguments
    return _kind(plan, callee) == group_norms.KIND


def groups(plan: Plan, callee: Callee, x: Dense) -> Groups | None:
    if callee.child:
        return group_norms.groups(plan, callee.child, x)
    given = _arguments(plan, callee, group_norms.KIND)
    return group_norms.of(plan, given, x, None) if given else None


def _is_usual(shape: object) -> bool:
    """With no weight it may be a signal's length, and each would compile a kernel.

    The answer for a shape never changes, or a checkpoint would recompute another graph.
    """
    if not isinstance(shape, (tuple, list)) or any(type(size) is not int for size in shape):
        return False
    if len(_shapes) < _MOST_SHAPES:
        _shapes.add(tuple(shape))
    return tuple(shape) in _shapes


def _kind(plan: Plan, callee: Callee) -> str | None:
    if not callee.arguments:
        return None
    kind: str | None = plan.fixed("{}.get(id({}))", _KINDS, callee.value)
    return kind


def _arguments(plan: Plan, callee: Callee, kind: str) -> dict[str, Value] | None:
    """By name. None for a call that torch would refuse."""
    defaults, count = _FUNCTIONS[kind][1], len(callee.arguments)
    names = [*[*defaults][: count - len(callee.keywords)], *callee.keywords]
    if len({*names} & {*defaults}) != count:
        return None
    given = dict(zip(names, callee.arguments, strict=True))
    if plan.assumed:
        unknown = (name for name in given if plan.peek(given[name]) is UNKNOWN)
        given |= {name: plan.let("{}", _USUAL[name]) for name in unknown if name in _USUAL}
    return {name: given.get(name) or plan.let("{}", each) for name, each in defaults.items()}
