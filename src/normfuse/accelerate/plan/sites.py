"""A site: one expression of a forward, with the decisions that have been made about it.

All layers of a class share their sites. A site's code has a guard and an action for each decision:

    def run(mark, module, waiting, a0, a1):
        if type(a0) is Linear and not a0.__dict__["_forward_hooks"] and ...:
            return F.linear(a1, weight, None)
        return miss(mark, module, waiting, a0, a1)

A miss decides, adds to that code, and runs the new action.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfuse.accelerate.marks import Mark
from normfuse.accelerate.plan import devices
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import (
    COMPUTED,
    TAKEN,
    Holder,
    Mode,
    Needed,
    Operand,
    Pending,
    Plan,
    Setting,
)
from normfuse.runtime.private.calls import version
from normfuse.runtime.private.modules import is_hooked

# Takes a plan and the site's arguments.
Decide = Callable[..., Operand]
Waiting = dict["Lazy", None]  # the lazy results that a call must be announced to

# Decisions are compiled a few at a time. A site that has met too many sorts of call starts again.
_TOGETHER, _MOST_DECISIONS = 8, 128
_sites = weakref.WeakSet["Site"]()


class Lazy(list[Any]):
    """A `Pending` at run time: its form, and then the values of its variables."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    # ---- All that a forward may ask of it

    @property
    def shape(self) -> torch.Size:
        shape: torch.Size = self[1].shape if self[0] is COMPUTED else self[self[0].shape_place]
        return shape

    @property
    def device(self) -> torch.device:
        device: torch.device = (self[1] if self[0] is COMPUTED else self[0].pending.facts).device
        return device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    ndim = property(dim)


class Form:
    """What all lazy values from one decision have in common."""

    def __init__(self, pending: Pending, mode: Mode | None, waits: bool) -> None:
        self.pending, self.mode, self.waits = pending, mode, waits
        self.variables = list({each.text: each for each in _values_in(pending)}.values())
        self.shape_place = 1 + [each.text for each in self.variables].index(
            pending.facts.shape.text
        )

    @functools.cached_property
    def site(self) -> "Site":
        """It computes the result where no other site can."""
        return Site(lambda plan, x: plan.real(x), 1, Setting(operands=[0], shared=[0]))


class _Decision(NamedTuple):
    guard: str
    action: list[str]
    constants: dict[str, object]


class Site:
    run: Callable[..., Any]

    def __init__(self, decide: Decide, count: int, setting: Setting) -> None:
        self._decide, self._setting = decide, setting
        self._arguments = [f"a{index}" for index in range(count)]
        self._parameters = ["mark", "module", "waiting", *self._arguments]
        self.forget()
        _sites.add(self)

    def forget(self) -> None:
        self.run = self._older = self._miss
        self._recent: list[_Decision] = []
        self._count = 0

    def _miss(self, *given: object) -> Any:
        plan = Plan(dict(zip(self._parameters, given, strict=True)), self._setting)
        result = self._planned(plan)
        action = [*plan.steps, f"return {result.text}"]
        self._add(_Decision(" and ".join(plan.terms) or "True", action, plan.constants))
        return _defined(list(plan.live), action, plan.constants)(*plan.live.values())

    def _add(self, decision: _Decision) -> None:
        if self._count >= _MOST_DECISIONS:
            self.forget()
        elif len(self._recent) >= _TOGETHER:
            self._older, self._recent = self.run, []
        self._recent, self._count = [decision, *self._recent], self._count + 1
        lines, scope = [], dict[str, object](older=self._older)
        for guard, action, constants in self._recent:
            # An attribute or a key that has gone is a miss too.
            lines += [f"try: hit = {guard}", "except (AttributeError, LookupError): hit = False"]
            lines += ["if hit:", *(f"    {line}" for line in action)]
            scope |= constants
        lines.append(f"return older({', '.join(self._parameters)})")
        self.run = _defined(self._parameters, lines, scope)

    def _planned(self, plan: Plan) -> Value:
        arguments = [*map(Value, self._arguments)]
        met = [self._met(plan, index, each) for index, each in enumerate(arguments)]
        # In a loop, one site calls children of several classes. The report keeps the last of each.
        child = type(plan.live.get("a0"))
        operands = [operand for operand, _ in met]
        key = hash((self, issubclass(child, nn.Module) and child))
        try:
            for each in operands:
                if isinstance(each, Pending) and each.holder and not each.SHARES:
                    raise Needed(each)
            result = delivered(plan, self._decide(plan, *operands))
        except Needed as needed:
            plan.steps, key = [], key + 1
            plan.findings = [each for each in plan.findings if not each.is_fused]
            place = next(index for index, each in enumerate(operands) if each is needed.pending)
            met, arguments[place] = [met[place]], plan.shared(needed.pending)
            again = plan.expression("{}.run", self)
            result = plan.call(again, plan.mark, plan.module, plan.waiting, *arguments)
        for operand, holder in met:
            if holder and isinstance(operand, Pending) and not operand.holder:
                plan.step("{}[:] = {}", holder.lazy, (TAKEN,))
                plan.stop_waiting(holder)
        plan.step("{}.ran[{}] = {}", plan.mark, key, tuple(plan.findings))
        return result

    def _met(self, plan: Plan, index: int, x: Value) -> tuple[Operand, Holder | None]:
        if index not in self._setting.operands or not plan.holds("type({}) is {}", x, Lazy):
            return plan.let("{}", x), None
        if (form := plan.fixed("{}[0]", x)) is COMPUTED:
            return plan.let("{}[1]", x), None
        for place, variable in enumerate(form.variables, 1):
            plan.live[variable.text] = plan.peek(x)[place]
            plan.terms.append(f"({variable.text} := {x.text}[{place}]) is {variable.text}")
        plan.mode, holder = form.mode, Holder(plan.let("{}", x), form)
        shared = index in self._setting.shared
        return dataclasses.replace(form.pending, holder=holder if shared else None), holder


def forget_decisions() -> None:
    for site in list(_sites):
        site.forget()


def _defined(parameters: Sequence[str], lines: Sequence[str], scope: dict[str, object]) -> Any:
    source = "\n    ".join([f"def run({', '.join(parameters)}):", *lines])
    defined: dict[str, Any] = {}
    exec(compile(source, "<normfuse site>", "exec"), dict(scope), defined)
    defined["run"].source = source
    return defined["run"]


def _values_in(holder: object) -> Iterator[Value]:
    if type(holder) is Value:
        yield holder
    elif isinstance(holder, tuple) or dataclasses.is_dataclass(holder):
        for each in holder if isinstance(holder, tuple) else vars(holder).values():
            yield from _values_in(each)


# ---- Lazy values, while a site plans


def is_wanted(plan: Plan, result: Operand) -> bool:
    """Whether the result is to go on undone."""
    return isinstance(result, Pending) and plan.goes_to(*result.TAKERS)


def delivered(plan: Plan, result: Operand) -> Value:
    """The expression that a site returns for its result."""
    if not isinstance(result, Pending) or result.holder or not is_wanted(plan, result):
        return plan.value(result)
    form = Form(result, plan.mode, plan.setting.waits)
    slots = "{}, " * (1 + len(form.variables))
    lazy = plan.expression(f"{{}}(({slots}))", Lazy, form, *form.variables)
    if form.waits:
        plan.step("{}[{}] = None", plan.waiting, lazy := plan.once(lazy))
    return lazy


def announcing(plan: Plan, child: Value | None, input: Value | None) -> list[object]:
    """What goes before a function and its arguments, for a call of `announced`."""
    return [
        announced,
        plan.expression("({}, {}, {})", plan.mark, plan.module, plan.waiting),
        child,
        input,
    ]


# ---- Lazy values, at run time


def resolved(mark: Mark, module: nn.Module, waiting: Waiting, lazy: Lazy) -> Any:
    """The real value for a variable. One that has been taken is never read again."""
    if lazy[0] is TAKEN:
        return None
    return lazy[1] if lazy[0] is COMPUTED else lazy[0].site.run(mark, module, waiting, lazy)


def announced(
    site: tuple[Mark, nn.Module, Waiting],
    child: nn.Module | None,
    input: Any,
    function: Callable[..., Any],
    /,
    *args: object,
    **kwargs: object,
) -> Any:
    """Call the model's code, having computed each waiting result that it might disturb.

    A `child` that is a linear layer or a norm is trusted to leave all but its `input` alone. A hook
    could still change a waiting tensor, and that is an error.
    """
    trusted = input.untyped_storage() if devices.is_supported(input) else None
    watched: list[Tensor] = []
    for lazy in list(site[2]):
        tensors = [each for each in lazy[1:] if isinstance(each, Tensor)]
        waits = trusted is not None and lazy[0] is not COMPUTED and lazy[0].pending.can_wait
        if waits and child is not None and any(map(Tensor.is_inference, tensors)):
            waits = not any(map(is_hooked, child.modules()))  # nothing would tell of a change
        if waits and not any(each.untyped_storage() is trusted for each in tensors):
            watched += tensors
        else:
            resolved(*site, lazy)
    before = _state_of(watched)
    result = function(*args, **kwargs)
    if watched and _state_of(watched) != before:
        raise RuntimeError(
            "normfuse: a linear layer, a norm or one of their hooks changed the grad mode, or "
            "another child's result in place; restore() the module that calls them"
        )
    return result


def _state_of(tensors: Sequence[Tensor]) -> object:
    return torch.is_grad_enabled(), [t.is_inference() or version(t) for t in tensors]
