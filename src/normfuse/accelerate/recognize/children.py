"""Guarded questions about a module: its class, its hooks, its attributes, and a probe's verdict."""

import functools
import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from normfuse.accelerate import marks
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Plan
from normfuse.accelerate.probe import code
from normfuse.accelerate.probe.memo import Verdict
from normfuse.accelerate.probe.sandbox import ABSENT, SCALARS, signature
from normfuse.runtime.private import modes
from normfuse.runtime.private.modules import is_hooked


class Child(NamedTuple):
    value: Value
    state: Value  # its `__dict__`
    kind: type[nn.Module]
    forward: Any  # the model's own
    is_plain: bool  # whether calling it runs that and nothing else, but for a tracker's hooks
    is_tracked: bool = False


def child(plan: Plan, value: Value, owner: type | None = None) -> Child | None:
    """None unless it is a module whose code and weights can be read without running anything.

    Inside the module's own call, `owner` is the class whose forward is to run.
    """
    module = plan.peek(value)
    if isinstance(module, nn.Module) and parametrize.is_parametrized(module):
        plan.holds("{}({})", parametrize.is_parametrized, value)  # each has a class of its own
        return None
    kind = plan.fixed("type({})", value, assumed=object)
    if not issubclass(kind, nn.Module):
        return None
    if type(inspect.getattr_static(kind, "forward")) is not FunctionType:
        return None  # TorchScript's
    state = plan.let("{}.__dict__", value)
    if owner is not None:
        return Child(value, state, kind, plan.fixed("{}.forward", owner), True)
    plan.fixed("{}.forward", kind)
    forward = plan.fixed("{}.forward", marks.owner_of_forward(kind))
    plain = plan.holds("{}.__call__ is {}", kind, modes.CALL)
    if (plan.assumed and not plan.assumed.hooks) or not plan.holds(
        modes.ANY_HOOK, state, *modes.GLOBAL_HOOKS
    ):
        return Child(value, state, kind, forward, plain)
    # Hooks are how offloading, pruning and FSDP do their work.
    return Child(
        value, state, kind, forward, plain and not plan.holds("{}({})", is_hooked, value), True
    )


def is_leaf(plan: Plan, module: Child) -> bool:
    return not plan.holds(modes.CHILDREN, module.state)


def mark(plan: Plan, module: Child) -> Value | None:
    if plan.holds("{} in {}", marks.MARK, module.state):
        return plan.let("{}[{}]", module.state, marks.MARK)
    return None


def attribute(plan: Plan, module: Child, name: str) -> Value:
    """It is ABSENT if there is none, or if only a property could tell."""
    state, inherited = plan.peek(module.state), inspect.getattr_static(module.kind, name, ABSENT)
    if inspect.isdatadescriptor(inherited):
        return plan.let("{}", ABSENT)
    if name in state:
        return plan.let("{}[{}]", module.state, name)
    if inherited is ABSENT and module.kind.__getattr__ is nn.Module.__getattr__:
        for registry in modes.REGISTRIES:
            if name in plan.answer(registry, module.state):
                plan.holds("{} in {}", name, module.state)
                return plan.let(registry + "[{1}]", module.state, name)
    return plan.let("getattr({}, {}, {})", module.value, name, ABSENT)


def optional(plan: Plan, module: Child, name: str) -> Value | None:
    value = attribute(plan, module, name)
    return None if plan.holds("{} is None", value) else value


def setting(plan: Plan, value: Value) -> Any:
    """The value if it is a number, a flag, a name or a tuple of sizes, or else ABSENT."""
    kind = plan.fixed("type({})", value, assumed=object)
    if issubclass(kind, SCALARS):
        return plan.fixed("{}", value)
    if issubclass(kind, (tuple, list)):
        live = plan.peek(value)
        if all(type(each) is int for each in live):
            return tuple(live) if plan.holds("{} == {}", value, live[:]) else ABSENT
        plan.holds("all(type(each) is int for each in {})", value)
    return ABSENT


def guarded(plan: Plan, module: Child | None, verdict: Verdict) -> dict[str, Value]:
    """Guards all that a verdict rests on. Gives each attribute that the probe read."""
    for read in verdict.reads:
        if read.how == "call":
            plan.holds("{}()", getattr(read.holder, read.name))
        elif read.value() is ABSENT:
            plan.holds(
                "{1} in {0}" if read.how == "item" else "hasattr({0}, {1})", read.holder, read.name
            )
        elif read.how == "cell":
            _pin(
                plan,
                id,
                "{}({})" if read.value() is None else "{1}.cell_contents",
                code.contents,
                read.holder,
            )
        else:
            place = f"{{}}[{read.name!r}]" if read.how == "item" else f"{{}}.{read.name}"
            _pin(plan, id, place, read.holder)
    values = {}
    for path in verdict.paths if module else ():
        first, *others = path.split(".")
        value = attribute(plan, module, first)  # type: ignore[arg-type]
        for name in others:
            value = plan.let("getattr({}, {}, {})", value, name, ABSENT)
        _pin(plan, type, "{}", value)
        values[path] = value
    return values


def _pin(plan: Plan, of_object: Callable[[Any], Any], place: str, *holders: object) -> None:
    """As comparing signatures does, with no call for the usual values."""
    live = plan.answer(place, *holders)
    constants = (
        type(live) is tuple and of_object is id and all(isinstance(v, SCALARS) for v in live)
    )
    shared = isinstance(live, (FunctionType, BuiltinFunctionType, type)) and not code.holds_state(
        live
    )
    if type(live) in (int, float):
        plan.fixed(f"type({place})", *holders)
        plan.fixed(place, *holders)
    elif isinstance(live, SCALARS) or constants or shared or live is ABSENT:
        plan.fixed(place, *holders)
    elif signature(live, of_object) == id(live) and not code.holds_state(live):
        plan.fixed(place, *holders)
    elif isinstance(live, Tensor):
        for each in (f"type({place})", f"{place}.dtype", f"{place}.shape"):
            plan.fixed(each, *holders)
    elif type(live) is MethodType:
        plan.fixed(f"{place}.__func__", *holders)
    elif type(live) is functools.partial and _has_only_names(live):
        plan.fixed(f"{place}.func", *holders)
        variable = plan.let(place, *holders)
        plan.holds("not {0}.args and {0}.keywords == {1}", variable, dict(live.keywords))
    else:
        expected = signature(live, of_object)
        plan.holds("{}({}, {}) == {}", signature, plan.let(place, *holders), of_object, expected)


def _has_only_names(partial: functools.partial[Any]) -> bool:
    names = all(type(each) is str for each in partial.keywords.values())
    return names and not partial.args and not code.holds_state(partial)
