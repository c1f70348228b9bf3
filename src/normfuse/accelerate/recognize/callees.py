"""What a child or a function does, for a site that would do that work in its place."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from normfuse.accelerate import foreign, marks
from normfuse.accelerate.plan import overwritten, sites
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Plan
from normfuse.accelerate.probe import code, stock
from normfuse.accelerate.probe.memo import Memo
from normfuse.accelerate.recognize import activations, children, gates, norms
from normfuse.accelerate.recognize.children import Child
from normfuse.runtime import recompute

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by torch's `approximate`
GATES = (*GELUS.values(), "silu", "sigmoid")  # the functions of `glu`
SMOOTH = (*GELUS.values(), "silu", "quick_gelu")  # the activations whose backward needs their input
FUNCTION_NAMES = ("gelu", "relu", "dropout", "silu", "sigmoid", "linear")
FUNCTIONS = {name: stock.function(name) for name in FUNCTION_NAMES}
_SIGMOID = stock.builtin(torch.sigmoid)
_FUNCTION_ROLES = {id(f): name for name, f in (*FUNCTIONS.items(), ("sigmoid", _SIGMOID))}
_FORWARDS = {
    stock.forward(kind): kind.__name__.lower()
    for kind in (nn.Linear, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
_CONVOLUTIONS = {stock.forward(kind) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)}
# By role: the settings, as the function names them and as the module does, with their defaults.
_SETTINGS: dict[str, dict[str, object]] = {
    "dropout": {"p": 0.5, "training": True, "inplace": False},
    "gelu": {"approximate": "none"},
    "relu": {"inplace": False},
    "silu": {"inplace": False},
}
_leaves = Memo[activations.Leaf]()


class Code(NamedTuple):
    """What a call runs: a plain function, or a module's forward or method."""

    function: FunctionType
    holder: Child | None


@dataclass(frozen=True, eq=False)
class Callee:
    """A live callee, with its arguments after the first."""

    value: Value
    arguments: tuple[Value, ...] = ()
    keywords: tuple[str, ...] = ()  # of the last of them
    # "linear", "dropout", "identity", "relu", one of GATES or SMOOTH, "norm", "scale",
    # "convolution" (of one position), "gate" (if a probe confirms it) or "other"
    role: str = "other"
    is_plain: bool = False  # whether it does only what its role says, and so need not be called
    child: Child | None = None
    dropout_p: float = 0.0
    in_place: bool = False
    operators: int = 1  # of torch's, that it runs
    scale: Value | None = None
    code: Code | None = None  # of a gate

    def plays(self, *roles: str) -> bool:
        return self.is_plain and self.role in roles

    def called(self, plan: Plan, x: Value, through: Sequence[object] = ()) -> Value:
        """The call as it was written, or with `through[0](*through[1:], ...)` around it."""
        count, child = len(self.arguments) - len(self.keywords), self.child
        keywords = dict(zip(self.keywords, self.arguments[count:], strict=True))
        before = [*through, self.value]
        if self.is_plain and not self.in_place:
            if child and not child.is_tracked and not through:
                before = [child.forward, self.value]
        elif plan.holds("{}", plan.waiting, assumed=False):
            x, trusted = plan.once(x), child and self.role in ("linear", "norm")
            if self.in_place:  # a waiting kernel may be about to save it
                plan.step("{}({})", overwritten.mark, x)
            before[:0] = sites.announcing(plan, *(self.value, x) if trusted else (None, None))
        elif child and child.is_plain and not child.is_tracked and not through:
            before = [child.kind.forward, self.value]  # which is all that `__call__` would run
        if (
            child
            and child.is_tracked
            and plan.holds("{}({})", foreign.has_unknown_hooks, self.value)
        ):
            before.insert(0, recompute.scoped)
        return plan.call(*before, x, *self.arguments[:count], **keywords)


def callee(plan: Plan, value: Value, arguments: Sequence[Value], keywords: Sequence[str]) -> Callee:
    found = Callee(value, tuple(arguments), tuple(keywords))
    if (child := children.child(plan, value)) is not None:
        found = replace(found, child=child)
        return found if arguments else _of_module(plan, found, child)
    if isinstance(live := plan.peek(value), nn.Module):  # parametrized, or TorchScript's
        is_linear = plan.holds(foreign.IS_LINEAR, plan.let("{}.__dict__", value))
        return replace(found, role="linear") if is_linear else found
    if type(live) is MethodType and not arguments:
        return _of_method(plan, found)
    if not isinstance(live, (FunctionType, BuiltinFunctionType)):
        return found
    if (role := _FUNCTION_ROLES.get(id(live))) is None:
        plan.holds("id({}) in {}", value, _FUNCTION_ROLES)
        if arguments or not plan.holds("{}({})", _is_worth_probing, value):
            return found
        return _probed(plan, found, Code(plan.fixed("{}", value), None), True)
    plan.fixed("{}", value)
    if role == "linear":
        return replace(found, role=role, is_plain=True)
    names = [*_SETTINGS.get(role, ())] if role != "gelu" else []  # whose one is a keyword
    names = [*names[: len(arguments) - len(keywords)], *keywords]
    if len({*names} & {*_SETTINGS.get(role, ())}) != len(arguments):  # torch has the message
        return found
    return _with_settings(plan, found, role, dict(zip(names, arguments, strict=True)), True)


def _of_module(plan: Plan, found: Callee, child: Child) -> Callee:
    if role := _FORWARDS.get(child.forward):
        holder, function = (torch, _SIGMOID) if role == "sigmoid" else (F, FUNCTIONS.get(role))
        if role != "identity" and not plan.holds(f"{{}}.{role} is {{}}", holder, function):
            return replace(found, role=role) if role == "linear" else found
        given = {name: children.attribute(plan, child, name) for name in _SETTINGS.get(role, ())}
        return _with_settings(plan, found, role, given, child.is_plain)
    if plan.holds(foreign.IS_LINEAR, child.state):
        return replace(found, role="linear")
    if child.forward in _CONVOLUTIONS:
        sizes = children.setting(plan, children.attribute(plan, child, "kernel_size"))
        is_pointwise = type(sizes) is tuple and {*sizes} == {1}
        return replace(found, role="convolution") if is_pointwise else found
    if not children.is_leaf(plan, child):
        return _as_gate(plan, found, Code(child.forward, child), child.is_plain)
    if norms.is_likely(plan, child):
        return replace(found, role="norm", is_plain=child.is_plain)
    if stock.is_torchs(child.forward):
        return found
    return _probed(plan, found, Code(child.forward, child), child.is_plain)


def _of_method(plan: Plan, found: Callee) -> Callee:
    """Only the calling module's own, whose hooks have no part in the call."""
    own = "{0}.__self__ is {1} and {2}({0}.__func__)"
    if not plan.holds(own, found.value, plan.module, _is_worth_probing, assumed=False):
        return found
    holder = children.child(plan, plan.module, marks.true_class(plan.peek(plan.module)))
    if holder is None:
        return found
    return _probed(plan, found, Code(plan.fixed("{}.__func__", found.value), holder), True)


def may_activate(function: object) -> bool:
    """By the names in its code."""
    names = code.names(function) if type(function) is FunctionType else set()
    return not names.isdisjoint(activations.CURVES | gates.CLAMPS)


def _is_worth_probing(function: Any) -> bool:
    """A function that is made inside another may be a new one at each call."""
    is_lasting = type(function) is FunctionType and "<locals>" not in function.__qualname__
    return is_lasting and _activates(function)


@functools.lru_cache(1024)
def _activates(function: FunctionType) -> bool:
    if stock.is_torchs(function) or code.holds_state(function):
        return False
    return any(map(may_activate, code.reached(function)))


def autocast_on_gpu(plan: Plan) -> bool:
    is_on = plan.mode is not None and plan.mode.autocast
    return is_on and plan.holds("{}('cuda')", torch.is_autocast_enabled)


def _probed(plan: Plan, found: Callee, runs: Code, is_plain: bool) -> Callee:
    module = plan.peek(runs.holder.value if runs.holder else plan.module)
    call = runs.holder is not None, autocast_on_gpu(plan)
    verdict = _leaves.get(module, runs.function, call, activations.probe)
    attributes, leaf = children.guarded(plan, runs.holder, verdict), verdict.found
    if isinstance(leaf, str):
        return _as_gate(plan, found, runs, is_plain)
    found = replace(found, role=leaf.role, operators=leaf.operators, is_plain=is_plain)
    return replace(found, scale=attributes.get(leaf.scale))


def _as_gate(plan: Plan, found: Callee, runs: Code, is_plain: bool) -> Callee:
    """A module with weights is rewritten instead. Either way is right, so no guard asks that."""
    if not gates.may_be_one(runs.function):
        return found
    if found.child:
        module = plan.peek(found.value)
        named = (activations.NAME.search(type(each).__name__) for each in module.children())
        has_weights = next(module.parameters(), None) is not None
        if has_weights or not (_activates(runs.function) or any(named)):
            return found
    return replace(found, role="gate", is_plain=is_plain, code=runs)


def _with_settings(
    plan: Plan, found: Callee, role: str, given: dict[str, Value], is_plain: bool
) -> Callee:
    settings = _SETTINGS.get(role, {}) | {n: children.setting(plan, v) for n, v in given.items()}
    if plan.assumed and role == "dropout":
        settings["training"] = True
        settings["p"] = settings["p"] if type(settings["p"]) in (int, float) else 0.5
    p: Any = settings.get("p", 0)
    flags = [settings.get(name, False) for name in ("training", "inplace")]
    role = GELUS.get(str(settings["approximate"]), "other") if role == "gelu" else role
    if type(p) not in (int, float) or not 0 <= p < 1 or {*map(type, flags)} != {bool}:
        return found
    if role == "dropout" and not (p := plan.dropout_p(p, bool(flags[0]))):
        return replace(found, role="identity", is_plain=is_plain)
    is_plain = is_plain and role != "other"
    return replace(found, role=role, is_plain=is_plain, dropout_p=p, in_place=bool(flags[1]))
