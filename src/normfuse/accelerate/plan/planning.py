"""What a rule may ask about a call's tensors and modes, and how it runs a kernel."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from normfuse import backends
from normfuse.accelerate import marks
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan import costs, devices, overwritten
from normfuse.accelerate.plan.guards import UNKNOWN, Guard, Value
from normfuse.ops import dropout
from normfuse.ops.declaration import KERNEL_DTYPES, Operation
from normfuse.runtime import recompute
from normfuse.runtime.kernels import Kernel, Kernels
from normfuse.runtime.private import calls, modes
from normfuse.runtime.watchers import PLAIN

CPU = torch.device("cpu")
TOO_SMALL = "its tensors were too small for a kernel to pay"
# In place of a lazy value's form: it has its result, or a site has had the last use of it.
COMPUTED, TAKEN = object(), object()


@dataclass(frozen=True, eq=False)
class Facts:
    """About a result, which need not have been computed."""

    shape: Value
    dtype: torch.dtype
    ndim: int
    device: torch.device


@dataclass(frozen=True, eq=False)
class Dense(Facts):
    """A tensor that kernels take."""

    value: Value
    is_fresh: bool = False  # whether an action makes it, contiguous, and nobody else has seen it


@dataclass(frozen=True, eq=False)
class Pending:
    """Work that a site leaves for the next, which fuses it or computes it.

    It cannot fail, and nobody watches it. Every `Value` in it must be a variable.
    """

    TAKERS: ClassVar[frozenset[str]]  # the sorts of site that are worth waiting for
    SHARES: ClassVar[bool] = False  # whether the rules that take it in see to any `holder`

    facts: Facts
    # If the model uses the result again: the lazy value that is to be given it.
    holder: "Holder | None" = field(default=None, kw_only=True)

    def compute(self, plan: "Plan") -> Value:
        raise NotImplementedError

    @property
    def can_wait(self) -> bool:
        """Whether it may stay undone while an adapted or hooked linear layer or norm is called."""
        return False


class Holder(NamedTuple):
    lazy: Value
    form: Any


Operand = Value | Pending


class Needed(Exception):
    """A rule must look at this result, so the site computes it and then decides again."""

    def __init__(self, pending: Pending) -> None:
        self.pending = pending


class Mode(NamedTuple):
    grad: bool
    autocast: bool
    is_watched: bool  # by a dispatch mode, for which kernels go by the route


class Setting(NamedTuple):
    """What a site's place in its function says."""

    takers: frozenset[str] = frozenset()  # the sorts of site that its result may go to undone
    waits: bool = False  # whether children may be called on the way
    operands: Collection[int] = ()  # the arguments that may be lazy
    shared: Collection[int] = ()  # those among them that the model uses again
    # Whether someone could then see or change that value, other than by arithmetic.
    leaks: Callable[["Plan"], bool] | None = None
    reaches: frozenset[str] = frozenset()  # the takers, and theirs for as far as no child is called
    sort: str = ""  # its own


class Assumed(NamedTuple):
    """In place of the tensors, before a model has run."""

    dtype: torch.dtype
    on_gpu: bool
    hooks: bool  # whether the children's hooks count
    remade: set[str]  # the expressions whose values would have recipes


class Plan(Guard):
    """One decision of one site."""

    mark, module, waiting = map(Value, ("mark", "module", "waiting"))

    def __init__(
        self, live: dict[str, object], setting: Setting, assumed: Assumed | None = None
    ) -> None:
        super().__init__(live, assumed is not None)
        self.setting, self.assumed = setting, assumed
        self.findings: list[Finding] = []

    # ---- The module and the modes

    def wants(self, kind: str) -> bool:
        return bool(self.assumed) or self.holds("{} in {}", kind, self.mark)

    def goes_to(self, *takers: str) -> bool:
        return not self.setting.takers.isdisjoint(takers)

    @functools.cached_property
    def mode(self) -> Mode | None:
        """None if stock must run. A lazy operand brings its own, since nothing can have changed."""
        if self.assumed:
            return Mode(True, False, False)
        watcher = self.fixed("{}()", _watcher) if self.holds(*modes.ANY_MODE) else "nobody"
        if watcher == "stock":
            return None
        self.fixed("{}.name if {} else None", backends.forced, backends.forcing)
        grad, autocast = (
            self.holds("{}()", f) for f in (torch.is_grad_enabled, calls.any_autocast)
        )
        if grad and self.holds("{}()", torch.is_inference_mode_enabled):  # nothing can be saved
            return None
        return Mode(grad, autocast, watcher != "nobody")

    @property
    def grad(self) -> bool:
        return self.mode is not None and self.mode.grad

    def autocast(self, x: Facts) -> torch.dtype | None:
        if not (self.mode and self.mode.autocast):
            return None
        dtype: torch.dtype | None = self.fixed("{}({})", devices.autocast_dtype, x.device)
        return dtype

    def on_gpu(self, x: Facts) -> bool:
        return self.assumed.on_gpu if self.assumed else devices.on_gpu(x.device)

    # ---- Operands

    def real(self, x: Operand) -> Value:
        """The operand, once it is computed."""
        if isinstance(x, Pending):
            raise Needed(x)
        return x

    def value(self, x: Operand) -> Value:
        """An expression that computes it. No question can be asked about that."""
        return x.compute(self) if isinstance(x, Pending) and not x.holder else self.real(x)

    def computed(self, pending: Pending) -> Value | None:
        """For work that was taken into other work: its result, if the model has since needed it."""
        holder = pending.holder
        if holder is None or self.holds("{}[0] is {}", holder.lazy, holder.form):
            return None
        return self.let("{}[1]", holder.lazy)

    def shared(self, pending: Pending) -> Value:
        """Its result, which the model's other uses of it get too."""
        if pending.holder is None:
            return pending.compute(self)
        return self.computed(pending) or self.give(pending.holder, pending.compute(self))

    def give(self, holder: Holder, result: Value) -> Value:
        self.step("{}[:] = {}, {}", holder.lazy, COMPUTED, result := self.once(result))
        self.stop_waiting(holder)
        return result

    def stop_waiting(self, holder: Holder) -> None:
        if holder.form.waits:
            self.step("del {}[{}]", self.waiting, holder.lazy)

    def dense(self, x: Operand, parameter: bool = False) -> Dense | None:
        """The facts of a tensor that has elements, and kernels for its dtype and device."""
        value = self.real(x)
        if self.assumed:
            known = self.peek(value)
            if known is not UNKNOWN and not isinstance(known, Tensor):
                return None
            return Dense(Value("unknown"), self.assumed.dtype, 3, CPU, value)
        if parameter and not self.holds("type({}) in {}", value, PLAIN):
            return None
        if not (parameter or self.holds("type({}) is {}", value, Tensor)) or not self.mode:
            return None
        unusual = "{0}.is_nested or {0}.layout is not {1} or {0}.is_neg()"
        if self.holds("{0}.layout is not {1}" if parameter else unusual, value, torch.strided):
            return None
        dtype, shape = self.fixed("{}.dtype", value), self.let("{}.shape", value)
        device = CPU if self.holds("{}.is_cpu", value) else self.fixed("{}.device", value)
        if dtype not in KERNEL_DTYPES or devices.obstacle(device) or self.holds("0 in {}", shape):
            return None
        ndim = self.fixed("{}.ndim", value)
        return Dense(shape, dtype, ndim, device, value) if ndim else None

    def facts(self, x: Operand, parameter: bool = False) -> Facts | None:
        return x.facts if isinstance(x, Pending) else self.dense(x, parameter)

    def column(self, parameter: Value, x: Facts, dim: int = -1) -> bool:
        """Whether a kernel can read it as a value for each of x's columns."""
        if (found := self.dense(parameter, parameter=True)) is None or found.device != x.device:
            return False
        one = bool(self.assumed) or found.ndim == 1
        return one and self.holds(f"{{}}[0] == {{}}[{dim}]", found.shape, x.shape)

    def is_contiguous(self, x: Dense) -> bool:
        return x.is_fresh or self.holds("{}.is_contiguous()", x.value)

    def in_order(self, x: Dense) -> bool:
        return self.is_contiguous(x) or self.holds("{}({})", devices.in_order, x.value)

    def alike(self, a: Facts, b: Facts) -> bool:
        return a.device == b.device and self.holds("{} == {}", a.shape, b.shape)

    def spreads(self, x: Facts, over: Facts, whole_rows: bool = False) -> bool:
        """Whether x broadcasts to the other's shape."""
        if x.device != over.device or x.ndim > over.ndim:
            return False
        tests = [f"{{0}}[{-n}] in (1, {{1}}[{-n}])" for n in range(1, x.ndim + 1)]
        tests += ["{0}[-1] == {1}[-1]"] * whole_rows
        return self.holds(" and ".join(tests), x.shape, over.shape)

    def trains(self, *tensors: Value | None) -> bool:
        return self.grad and any(t and self.holds("{}.requires_grad", t) for t in tensors)

    def has_recipe(self, x: Value) -> bool:
        """Whether backward can make it again."""
        if self.assumed:
            return x.text in self.assumed.remade
        is_plain = "{0}.recipes and type({1}) is {2} and {1}.layout is {3}"
        question = is_plain + " and id({1}.untyped_storage()) in {0}.recipes"
        return self.holds(question, recompute.local, x, Tensor, torch.strided)

    # ---- Kernels

    def pays(self, kind: str | None, x: Facts, work: costs.Work, drops: bool = False) -> bool:
        """A reentrant checkpoint runs without gradients first, and must draw the same masks."""
        fewest = costs.fewest(work, self.on_gpu(x), self.grad or drops, x.dtype.itemsize)
        if self._has(x, fewest):
            return True
        self.left(kind, TOO_SMALL)
        return False

    def is_large(self, x: Facts) -> bool:
        """Whether its memory matters."""
        return self._has(x, costs.worth_saving(self.on_gpu(x)))

    def is_worth_remaking(self, x: Facts) -> bool:
        return self.grad and self.is_large(x) and not self.holds("{} in {}", marks.RAW, self.mark)

    def _has(self, x: Facts, elements: float) -> bool:
        return not elements or self.holds(
            "{}.numel() >= {} or {}.any_size", x.shape, elements, self.mark
        )

    def saved(self, x: Dense) -> Value:
        """The tensor, for a kernel that saves it where stock may have saved a copy."""
        doubt = "{} or {}.is_inference()"
        if (
            self.grad
            and not x.is_fresh
            and self.holds(doubt, overwritten.marked, x.value, assumed=False)
        ):
            return self.call(overwritten.safe_to_save, x.value)
        return x.value

    def kernel(self, kind: type[Operation], options: Sequence[object], rows: Facts | None) -> Value:
        """Give `rows` if the guard fixes all of the route's key but their width."""
        if rows is None or (self.mode and self.mode.is_watched):
            return self.expression("{}", Kernel(kind, tuple(options), routed=True))
        return self.expression("{}[{}[-1]]", Kernels(kind, tuple(options)), rows.shape)

    def run(self, kernel: Value, *operands: Value | None) -> Value:
        return self.call(self.expression("{}.run", kernel), *operands, None, None)

    def remade(
        self, kernel: Value, x: Facts, *operands: Value | None, drops: bool = False
    ) -> Value:
        """The same, and a linear layer that is given the result saves the operands in its place."""
        if not self.is_worth_remaking(x):
            return self.run(kernel, *operands)
        seed = self.call(dropout.draw_seed, x.device) if drops else None
        return self._with_recipe(self.call(recompute.made, kernel, seed, *operands))

    def remember(self, result: Value, kernel: Value, *operands: Value | None) -> Value:
        """For the result of another kernel, which this one would give again."""
        result = self.once(result)
        self.step("{}", self.call(recompute.remember, result, kernel, None, *operands))
        return self._with_recipe(result)

    def _with_recipe(self, result: Value) -> Value:
        if self.assumed:
            self.assumed.remade.add(result.text)
        return result

    # ---- For `report` and `verify`

    def fused(self, kind: str | None, note: str = "") -> None:
        self.findings += [Finding(kind, True, note)] if kind else []

    def left(self, kind: str | None, reason: str, for_good: bool = False) -> None:
        """Unless it is for good, another call could be fused."""
        self.findings += [Finding(kind, not for_good, reason, not for_good)] if kind else []

    def note_on(self, mark: Value | None, finding: Finding) -> None:
        """For a child, whose work this site does."""
        if mark:
            self.step("{}.ran[None] = {}", mark, (finding,))

    def dropout_p(self, p: float, training: bool) -> float:
        """`marks.dropout_p`."""
        if self.assumed or training or not p:
            return float(p)
        if (drops := self.fixed("{}.drops", self.mark)) is not None:
            self.fused(marks.DROPOUT)
        return marks.NEARLY_NONE * bool(drops)


def _watcher() -> str:
    if modes.changes_functions() or calls.traced():
        return "stock"
    return "a mode" if calls.observed() else "nobody"
