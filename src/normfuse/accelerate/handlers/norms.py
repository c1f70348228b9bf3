"""A norm's own forward: over the last dimensions or the channels, gated, or in groups."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from normfuse import modules
from normfuse.accelerate import marks
from normfuse.accelerate.marks import MARK, Finding
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import TOO_SMALL, Dense, Plan, Setting
from normfuse.accelerate.plan.sites import Site
from normfuse.accelerate.probe import stock
from normfuse.accelerate.recognize import children, group_norms, norms
from normfuse.accelerate.recognize.children import Child
from normfuse.accelerate.recognize.norms import KINDS, Norm
from normfuse.accelerate.rules.norm import alone
from normfuse.accelerate.swap import Handler, Place
from normfuse.runtime.private.modules import is_leaf

ALREADY = "it is normfuse's own"
_OUR_CHANNELS = (modules.LayerNorm2d.forward, modules.RMSNorm2d.forward)

# Takes a plan, the module and its tensors. Gives None to run the module's own code.
Rule = Callable[..., Value | None]


# ---- What each family runs


def _rows(plan: Plan, own: Child, x: Dense) -> Value | None:
    return (norm := norms.norm(plan, own, x)) and alone(plan, norm, x)


def _pays(plan: Plan, kind: str, norm: Norm, x: Dense) -> bool:
    pays = plan.pays(None, x, norm.work._replace(operators=norm.work.operators - 2))  # the route
    norm.note(plan, Finding(kind, True, "" if pays else TOO_SMALL, not pays))
    return pays


def _channels(plan: Plan, own: Child, x: Dense) -> Value | None:
    norm = norms.norm(plan, own, x, axis=1)
    if norm is None or (formula := norm.formula).layout == "unknown":
        return None
    contiguous = plan.is_contiguous(x)
    by_rows = formula.layout == "dense" or (
        not contiguous and plan.holds("{}.movedim(1, -1).is_contiguous()", x.value)
    )
    if not (by_rows or (contiguous and formula.rounding == "once")) or not _pays(
        plan, "channel_norm", norm, x
    ):
        return None
    if not by_rows:
        return plan.call(formula.over_channels, plan.saved(x), norm.weight, norm.bias)
    rows = plan.expression("{}.movedim(1, -1)", plan.saved(x))
    return plan.expression(
        "{}.movedim(-1, 1)", plan.call(formula.over_rows, rows, norm.weight, norm.bias)
    )


def _gated(plan: Plan, own: Child, x: Dense, gate: Dense | None = None) -> Value | None:
    if gate is None:
        return _rows(plan, own, x)
    norm = norms.norm(plan, own, x, gate=gate.dtype) if plan.alike(x, gate) else None
    # Elementwise code would keep the order of permuted dimensions.
    if not (
        norm and plan.in_order(x) and plan.in_order(gate) and _pays(plan, "gated_norm", norm, x)
    ):
        return None
    return plan.call(norm.formula.gated, plan.saved(x), plan.saved(gate), norm.weight)


def _groups(plan: Plan, own: Child, x: Dense) -> Value | None:
    return (groups := group_norms.groups(plan, own, x)) and groups.run(plan, x, None)


def _decide(rule: Rule, original: Any, plan: Plan, *arguments: Value) -> Value:
    own, tensors = children.child(plan, plan.module, original), [*map(plan.dense, arguments)]
    found = rule(plan, own, *tensors) if own and all(tensors) else None
    return found or plan.expression("{}", NotImplemented)


@functools.cache
def _forward(rule: Rule, original: Any) -> Callable[..., Any]:
    decide = functools.partial(_decide, rule, original)
    one, two = (Site(decide, count, Setting()) for count in (1, 2))
    # The name of a gate, which may be given by its keyword.
    second = [*inspect.signature(original.forward).parameters, "", "", ""][2]

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mark, result = module.__dict__[MARK], NotImplemented
        given = (
            (*args, kwargs[second])
            if kwargs and kwargs.keys() == {second}
            else ()
            if kwargs
            else args
        )
        match given:
            case [x]:
                result = one.run(mark, module, (), x)
            case [x, None] if rule is _gated:
                result = one.run(mark, module, (), x)
            case [x, gate] if rule is _gated:
                result = two.run(mark, module, (), x, gate)
        return original.forward(module, *args, **kwargs) if result is NotImplemented else result

    return forward


# ---- Which modules belong to each


def is_named(module: nn.Module) -> bool:
    """Whether its class claims to be a norm, which decides only what is reported."""
    is_subclass = isinstance(module, (nn.LayerNorm, nn.RMSNorm))
    return is_subclass or bool(re.search("(Layer|RMS|Rms)Norm", type(module).__name__))


def is_declined(findings: list[Finding]) -> bool:
    """Whether they say that the module looks like a norm, and that no kernel is all of it."""
    kind, fusable, reason, _ = findings[0]
    return kind in ("norm", group_norms.KIND) and not fusable and reason != ALREADY


def _may_wrap(forward: object) -> bool:
    """One that can take a residual or a condition too is better off rewritten."""
    return not stock.is_torchs(forward) and norms.takes(forward, 1) and not norms.takes(forward, 2)


def _examine_torch(module: nn.Module, place: Place) -> list[Finding]:
    forward = marks.forward_of(module)
    if forward in norms.OURS:
        return [Finding(KINDS[norms.OURS[forward]], False, ALREADY)]
    center = norms.TORCH.get(forward)
    if center is not None and getattr(F, KINDS[center]) is norms.FUNCTIONS[center]:
        return [Finding(KINDS[center], True)]
    if center is not None or (
        marks.handler_of(module) == "torch_norm" and stock.is_torchs(forward)
    ):
        return [Finding("norm", False, "torch's code for it has been patched")]
    return _examine_other(module, place) if marks.handler_of(module) else []


def _examine_other(module: nn.Module, place: Place) -> list[Finding]:
    name, forward = type(module).__name__, marks.forward_of(module)
    has_tensors = any(True for _ in (*module.parameters(False), *module.buffers(False)))
    named = is_named(module)
    if not is_leaf(module):
        reason = "it has child modules"
        for call in norms.likely_calls(module) if _may_wrap(forward) else ():
            if not isinstance(found := norms.verdict(module, forward, call).found, str):
                return [] if found.ours else [Finding(KINDS[found.center], True)]
            reason = f"it has child modules, and {found}"
        return [Finding("norm", False, reason)] if named and has_tensors else []
    if stock.is_torchs(forward):
        return [Finding("norm", False, "its forward has a decorator of torch's")] if named else []
    if not norms.takes(forward, 1):
        return [Finding("norm", False, "it takes more than one tensor")] if named else []

    reason = "it is no small module with vectors for parameters"
    for call in norms.likely_calls(module):
        if not isinstance(found := norms.verdict(module, forward, call).found, str):
            return [Finding(KINDS[found.center], not found.ours, ALREADY * found.ours)]
        reason = str(found)
    if stock.home(forward).startswith("normfuse."):  # a sharded one
        return [Finding("norm", False, ALREADY)]
    return [Finding("norm", False, reason)] if named or re.search("Norm(?!alize)", name) else []


def _examine_forms(
    kind: str, count: int, forms: list[Any], module: nn.Module, place: Place
) -> list[Finding]:
    """Whether a module with `count` arguments is a norm in one of these forms of call."""
    if (forward := marks.forward_of(module)) in _OUR_CHANNELS:
        return [Finding("channel_norm", False, ALREADY)]
    if next(module.parameters(), None) is None or not (
        is_leaf(module) or (count == 1 and _may_wrap(forward))
    ):
        return []
    if stock.is_torchs(forward) or not norms.takes(forward, count):
        return []
    calls = (
        call._replace(**form) for call, form in itertools.product(norms.likely_calls(module), forms)
    )
    fits = any(not isinstance(norms.verdict(module, forward, call).found, str) for call in calls)
    return [Finding(kind, True)] if fits else []


def _examine_groups(module: nn.Module, place: Place) -> list[Finding]:
    if not isinstance(module, nn.GroupNorm):
        return []
    if (forward := marks.forward_of(module)) is modules.GroupNorm.forward:
        return [Finding(group_norms.KIND, False, ALREADY)]
    is_torchs = forward is group_norms.FORWARD and F.group_norm is group_norms.FUNCTION
    return [Finding(group_norms.KIND, is_torchs, "" if is_torchs else "its code is not torch's")]


def _handler(examine: Callable[[nn.Module, Place], list[Finding]], rule: Rule) -> Handler:
    return Handler(examine, lambda plan, original: _forward(rule, original))


TORCH, OTHER = _handler(_examine_torch, _rows), _handler(_examine_other, _rows)
GROUPS = _handler(_examine_groups, _groups)
GATED = _handler(
    functools.partial(_examine_forms, "gated_norm", 2, [{"gate": torch.float32}]), _gated
)
CHANNELS = _handler(
    functools.partial(_examine_forms, "channel_norm", 1, [{"axis": 1, "ndim": n} for n in (4, 3)]),
    _channels,
)
