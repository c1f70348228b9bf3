"""Modules with children: their forward runs rewritten, and a `Sequential`'s by the same rules."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from normfuse.accelerate import foreign, marks
from normfuse.accelerate.handlers import norms
from normfuse.accelerate.marks import MARK, Finding
from normfuse.accelerate.plan.planning import Assumed, Plan, Setting
from normfuse.accelerate.plan.sites import Site
from normfuse.accelerate.probe import code, stock
from normfuse.accelerate.recognize import callees, norm_calls
from normfuse.accelerate.rewrite.engine import NOBODY, REWRITER
from normfuse.accelerate.rewrite.rehearsal import SEQUENTIAL, Rehearsal, Stage
from normfuse.accelerate.rules import expressions, sums
from normfuse.accelerate.swap import Handler, Place
from normfuse.runtime.private.modules import is_hooked, is_leaf

_CALL = functools.partial(expressions.call, ())
_BACKWARD = f"{sums.NO_NORM}, so only the sum of their gradients can be fused"
_HOOKED = "a child that it needs has a hook, so it is called"


def choose(plan: Plan, original: Any) -> Callable[..., Any] | None:
    if (forward := plan.fixed("{}.forward", original)) is SEQUENTIAL:
        return _sequential
    return REWRITER.function(plan, original, forward)


def _sequential(module: Any, input: object) -> Any:
    mark, children = module.__dict__[MARK], [*module]
    for left, child in zip(range(len(children))[::-1], children, strict=True):
        input = _site(left, child.__class__).run(mark, module, (), child, input)
    return input


@functools.lru_cache(maxsize=1024)
def _site(left: int, kind: type) -> Site:
    """For a child of this class, with this many after it."""
    return Site(_CALL, 2, Setting(frozenset(["call"]) if left else NOBODY, operands=[1]))


def stage() -> Stage:
    return Stage(_CALL)


def rehearsed(module: nn.Module, place: Place, hooks: bool = False) -> Rehearsal:
    return place.stage.rehearsed(module, _assumed(place, hooks))


def _assumed(place: Place, hooks: bool = False) -> Assumed:
    return Assumed(place.dtype, place.on_gpu, hooks, set())


def examine(module: nn.Module, place: Place) -> list[Finding]:
    # Experts have no children, and hold their matrices themselves.
    if is_leaf(module) and (_matrices(module) < 2 or stock.is_torchs(marks.forward_of(module))):
        return _of_a_leaf(module, place)
    plan, bare = Plan({}, Setting(), _assumed(place)), rehearsed(module, place)
    kinds = (
        {type(each): each for each in module.children()}
        if len(bare.findings) or bare.obstacle
        else {}
    )
    by_kind = {
        k: norm_calls.callee(plan, plan.let("{}", each), (), ()).role for k, each in kinds.items()
    }
    roles = [by_kind.get(type(each), "other") for each in module.children()]
    if bare.obstacle:
        return [Finding(kind, False, bare.obstacle) for kind in _likely_kinds(module, roles)]
    found = marks.summary(each for each in bare.findings if _counts(each, module, roles))
    if Finding(marks.FORK, True) in found:
        found = [f._replace(reason=_BACKWARD) if f.reason == sums.NO_NORM else f for f in found]
    if not any(map(is_hooked, module.children())):
        return found
    fused = {each.kind for each in rehearsed(module, place, hooks=True).findings if each.is_fused}
    return [
        Finding(each.kind, True, _HOOKED, idle=True)
        if each.is_fused and each.kind not in fused
        else each
        for each in found
    ]


def _of_a_leaf(module: nn.Module, place: Place) -> list[Finding]:
    """Its calls of torch's norms; and of a rotary helper, if its state keeps a parent from that."""
    forward = inspect.unwrap(marks.forward_of(module))
    names = code.names(forward) if inspect.isfunction(forward) else set()
    if stock.is_torchs(forward) or not names:
        return []
    is_subclass = isinstance(module, (nn.GroupNorm, nn.LayerNorm, nn.RMSNorm))  # for `super()`
    if names.isdisjoint(norm_calls.NAMES) and not is_subclass:
        keeps_state = code.keeps_state(forward, type(module))
        found = marks.summary(rehearsed(module, place).findings) if keeps_state else []
        return [each for each in found if each.fusable and each.kind == "rotary"]
    found = marks.summary(rehearsed(module, place).findings)
    return [each for each in found if each.fusable and each.kind not in ("mlp", "adapter")]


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
        has_norm = "norm" in roles or any(map(norms.is_named, module.children()))  # of channels
        return has_norm and len(roles) > 1 and not is_stack
    if finding.kind == "mlp" and not finding.fusable:
        return roles.count("linear") > 1
    # A gated norm's code looks like a gated MLP's.
    return finding.kind != "mlp" or "linear" in roles or _matrices(module) > 0


def _matrices(module: nn.Module) -> int:
    weights = (each for each in module.parameters() if not nn.parameter.is_lazy(each))
    return sum(len(foreign.whole_shape(each)) > 1 for each in weights)


HANDLER = Handler(examine, choose)
