"""Modules with children: their forward runs rewritten, and a `Sequential`'s by the same rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from normfuse.accelerate import foreign, marks
from normfuse.accelerate.marks import MARK, Finding
from normfuse.accelerate.plan.planning import Assumed, Plan, Setting
from normfuse.accelerate.plan.sites import Site
from normfuse.accelerate.probe import code, stock
from normfuse.accelerate.recognize import callees
from normfuse.accelerate.rewrite.engine import NOBODY, REWRITER
from normfuse.accelerate.rewrite.rehearsal import Rehearsal
from normfuse.accelerate.rules import expressions, sums
from normfuse.accelerate.swap import Handler, Place
from normfuse.runtime.private.modules import is_hooked, is_leaf

_SEQUENTIAL = stock.forward(nn.Sequential)
_CALL = functools.partial(expressions.call, ())
_HOOKED = "a child that it needs has a hook, so it is called"


def choose(plan: Plan, original: Any) -> Callable[..., Any] | None:
    if (forward := plan.fixed("{}.forward", original)) is _SEQUENTIAL:
        return _sequential
    return REWRITER.function(plan, original, forward)


def _sequential(module: Any, input: Any) -> Any:
    mark, children = module.__dict__[MARK], [*module]
    for left, child in zip(range(len(children))[::-1], children, strict=True):
        input = _site(left, type(child)).run(mark, module, (), child, input)
    return input


@functools.lru_cache(maxsize=1024)
def _site(left: int, kind: type) -> Site:
    """For a child of this class, with this many after it."""
    return Site(_CALL, 2, Setting(frozenset(["call"]) if left else NOBODY, operands=[1]))


def rehearsed(module: nn.Module, place: Place, hooks: bool = True) -> Rehearsal | str:
    """Or why its forward cannot be rewritten."""
    if (found := place.rehearsals.get(key := (module, hooks, place.previous))) is not None:
        return found  # type: ignore[no-any-return]

    def gives_recipe(child: object) -> bool:
        if (
            not isinstance(child, nn.Module)
            or is_leaf(child)
            or not marks.has_python_forward(child)
        ):
            return False
        inner = rehearsed(child, place._replace(previous=None), hooks)
        return not isinstance(inner, str) and inner.ends_in_a_recipe

    owner, assumed = (
        marks.owner_of_forward(type(module)),
        Assumed(place.dtype, place.on_gpu, hooks, set()),
    )
    place.rehearsals[key] = found = Rehearsal(module, assumed, gives_recipe)
    if owner.forward is _SEQUENTIAL:
        found.sequence(_CALL, gives_recipe(place.previous))
    elif owner.forward is not nn.Module.forward and not is_leaf(module):
        body = REWRITER.body(owner, owner.forward, 0, NOBODY)
        if isinstance(body, str):
            place.rehearsals[key] = found = body
        else:
            found.function(body, gives_recipe(place.previous))
    return found


def examine(module: nn.Module, place: Place) -> list[Finding]:
    if is_leaf(module):
        return []
    plan = Plan({}, Setting(), Assumed(place.dtype, place.on_gpu, False, set()))
    roles = [callees.callee(plan, plan.let("{}", each), (), ()).role for each in module.children()]
    if isinstance(bare := rehearsed(module, place, hooks=False), str):
        return [Finding(kind, False, bare) for kind in _likely_kinds(module, roles)]
    found = marks.summary(each for each in bare.findings if _counts(each, module, roles))
    if any(map(is_hooked, module.children())) and not isinstance(
        real := rehearsed(module, place), str
    ):
        fused = {each.kind for each in real.findings if each.is_fused}
        idle = [each for each in found if each.is_fused and each.kind not in fused]
        return [
            Finding(each.kind, True, _HOOKED, idle=True) if each in idle else each for each in found
        ]
    return found


def _likely_kinds(module: nn.Module, roles: Sequence[str]) -> list[str]:
    """For a forward that cannot be rewritten, by its children and its bytecode."""
    functions = code.reached(marks.forward_of(module), type(module))
    names = set[str]().union(*map(code.names, functions))
    held = [getattr(value, "__name__", "") for name, value in vars(module).items() if name in names]
    activates = not {*callees.GATES}.isdisjoint([*roles, *names, *held])
    likely = {
        "residual": "norm" in roles and any(map(code.adds, functions)),
        "mlp": "linear" in roles and activates,
    }
    return [kind for kind in likely if likely[kind]]


def _counts(finding: Finding, module: nn.Module, roles: Sequence[str]) -> bool:
    """A sum with no norm is no loss, and nor is an activation outside an MLP."""
    if finding.reason == sums.NO_NORM:
        is_stack = any(isinstance(child, nn.ModuleList) for child in module.children())
        return "norm" in roles and len(roles) > 1 and not is_stack
    if finding.kind == "mlp" and not finding.fusable:
        return roles.count("linear") > 1
    # A gated norm's code looks like a gated MLP's.
    matrices = (
        len(foreign.whole_shape(each)) > 1
        for each in module.parameters()
        if not nn.parameter.is_lazy(each)
    )
    return finding.kind != "mlp" or "linear" in roles or any(matrices)


HANDLER = Handler(examine, choose)
