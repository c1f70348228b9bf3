"""A linear layer and a dropout wait for what follows, which may take over the bias and the mask.

    h = self.dense(x)               h = Branch(x, dense)
    h = self.dropout(h)             h = Branch(x, dense, p)

A linear layer of any class saves its input's recipe, if that has one, in place of the input.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, nn

from normfuse.accelerate import exposure, marks
from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Facts, Operand, Pending, Plan
from normfuse.accelerate.recognize import callees, children
from normfuse.accelerate.recognize.callees import FUNCTIONS, GATES, SMOOTH, Callee
from normfuse.accelerate.rules import channels_last
from normfuse.ops.activation import Activation
from normfuse.runtime import recompute
from normfuse.runtime.watchers import PLAIN

ADAPTER = "adapter"
_LAYERS = ("linear", "convolution")
DROPOUT = Work(2, 3.0)  # torch's CPU draws its mask on one thread


class Linear(NamedTuple):
    weight: Value
    bias: Value | None
    consumes: bool  # whether it saves a recipe

    def of(self, plan: Plan, x: Value, bias: Value | None) -> Value:
        through = [recompute.consume] * self.consumes
        return plan.call(*through, FUNCTIONS["linear"], x, self.weight, bias)


@dataclass(frozen=True, eq=False)
class Branch(Pending):
    """`dropout(function(linear(input)))`, where any of the three may be absent."""

    TAKERS = frozenset(["call", "method", "logits", "sum", "product"])

    input: Dense
    linear: Linear | None = None
    function: str = "identity"
    dropout_p: float = 0.0
    written: tuple[Callee, ...] = ()  # the calls after the linear layer
    kind: str = "mlp"  # that a kernel for it alone would be put down to
    is_saved: bool = False  # whether backward keeps the input in any case

    def then(self, callee: Callee) -> "Branch":
        written = (*self.written, callee)
        if callee.role == "dropout":
            return replace(self, written=written, dropout_p=callee.dropout_p)
        return replace(self, written=written, function=callee.role)

    @property
    def is_gate(self) -> bool:
        return self.function in GATES and not self.dropout_p

    @property
    def can_wait(self) -> bool:
        return self.is_gate and not self.linear

    def trains(self, plan: Plan) -> bool:
        return plan.trains(self.input.value, *self.linear[:2] if self.linear else ())

    def is_contiguous(self, plan: Plan) -> bool:
        return bool(self.linear) or plan.is_contiguous(self.input)

    def without_bias(self, plan: Plan) -> tuple[Value, Value | None]:
        """The product, and the bias that is yet to be added to it."""
        if self.linear is None:
            return self.input.value, None
        return self.linear.of(plan, self.input.value, None), self.linear.bias

    def past_linear(self, plan: Plan) -> "Branch":
        """With the linear layer computed."""
        if self.linear is None:
            return self
        y = plan.once(self.linear.of(plan, self.input.value, self.linear.bias))
        return replace(self, input=fresh(self.facts, y), linear=None)

    def compute(self, plan: Plan) -> Value:
        if self._pays(plan):
            return self._fused(plan)
        result = self.input.value
        result = self.linear.of(plan, result, self.linear.bias) if self.linear else result
        return functools.reduce(lambda x, callee: callee.called(plan, x), self.written, result)

    def _pays(self, plan: Plan) -> bool:
        """Where there is a dropout, the answer may not depend on the grad mode."""
        function, p, on_gpu = self.function, self.dropout_p, plan.on_gpu(self.facts)
        is_smooth, kind = function in SMOOTH, self._reported
        if not self.written or function == "sigmoid":
            return False
        # A dropout alone may follow an add norm, which runs at fewer sizes without gradients.
        is_alone = function == "identity" and not self.linear
        if not (plan.wants(self.kind) or (is_alone and plan.wants("residual"))):
            return False
        if function == "silu" and plan.assumed and not (self.linear or _is_an_mlp(plan)):
            return False
        if function == "relu" and not p:
            plan.left(kind, "it has ReLU, with no gate that a kernel takes", for_good=True)
        elif on_gpu and not is_smooth and not (self.kind == ADAPTER and plan.is_large(self.facts)):
            plan.left(kind, "on a GPU, ReLU and dropout are left to torch")
        elif not (self.is_contiguous(plan) or self._is_channels_last(plan)):
            plan.left(kind, "its activation's input is not contiguous")
        elif function == "silu" and not self._is_channels_last(plan) and self._is_narrow(plan):
            plan.left(kind, "its SiLU's rows are too short for a kernel; try channels last")
        else:
            # torch's own GELU runs at memory speed. What is left to win is memory.
            operators = self.written[0].operators if function != "identity" else 0
            saves = is_smooth and (p > 0 or self.trains(plan))
            work = Work(operators, 0.3 * max(operators - 1, 0.03), saves)
            return plan.pays(kind, self.facts, work.plus(DROPOUT) if p else work, drops=p > 0)
        return False

    def _is_narrow(self, plan: Plan) -> bool:
        """As a small image's lines are."""
        question = "{}[-1] < 32 and not {}.any_size"
        return self.facts.ndim > 3 and plan.holds(question, self.facts.shape, plan.mark)

    def _is_channels_last(self, plan: Plan) -> bool:
        return self.function in SMOOTH and not self.linear and channels_last.holds(plan, self.input)

    @property
    def _reported(self) -> str | None:
        """A dropout on its own makes no MLP."""
        return self.kind if self.function != "identity" or self.is_saved else None

    def _fused(self, plan: Plan) -> Value:
        function, p = self.function, self.dropout_p
        if self._is_channels_last(plan):
            rows = channels_last.as_rows(plan, replace(self.input, value=plan.saved(self.input)))
            kernel = plan.kernel(Activation, (function, p), rows)
            plan.fused(self.kind)
            y = plan.remade(kernel, self.facts, rows.value, None, drops=p > 0)
            return channels_last.restored(plan, y)
        x, bias = self.without_bias(plan)
        if (function != "identity" or self.kind == ADAPTER) and not self.linear:
            x = plan.saved(self.input)
        if function == "relu" and not self.linear:  # stock saves its result, and not its input
            x, function = self.written[0].called(plan, self.input.value), "identity"
        kernel = plan.kernel(Activation, (function, p), self.facts)
        is_given = not (self.linear or self.input.is_fresh)
        if self._reported or (is_given and plan.wants(self.kind) and plan.has_recipe(x)):
            plan.fused(self.kind)
            return plan.remade(kernel, self.facts, x, bias, drops=p > 0)
        return plan.run(kernel, x, bias)


def _is_an_mlp(plan: Plan) -> bool:
    """In a rehearsal. Other SiLUs mostly lie before a layer that takes no recipe."""
    found = (plan.let("{}", child) for child in plan.peek(plan.module).children())
    return sum(callees.callee(plan, each, (), ()).role in _LAYERS for each in found) > 1


def fresh(like: Facts, value: Value) -> Dense:
    return Dense(like.shape, like.dtype, like.ndim, like.device, value, is_fresh=True)


def of(plan: Plan, x: Operand) -> Branch | None:
    """With nothing in it yet."""
    return Branch(dense, dense) if (dense := plan.dense(x)) else None


def as_branch(plan: Plan, x: Operand) -> Branch | None:
    """With any linear layer and dropout that an add norm can take over."""
    return x if isinstance(x, Branch) and x.function == "identity" else of(plan, x)


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if callee.plays("identity"):
        if isinstance(x, Pending):
            return plan.real(x) if x.holder else x
        return x if plan.holds("type({}) is {}", x, Tensor) else None  # all that a probe gave it
    if callee.role in _LAYERS:
        return _linear(plan, callee, plan.real(x))
    if callee.plays("dropout") and not (plan.assumed or callee.in_place) and plan.wants(ADAPTER):
        # The adapter's first product saves a recipe in place of the dropped copy.
        return (alone := of(plan, x)) and replace(alone, kind=ADAPTER, is_saved=True).then(callee)
    if not callee.plays("dropout") or not (plan.wants("mlp") or plan.wants("residual")):
        return None
    branch = x if isinstance(x, Branch) and not x.dropout_p else of(plan, x)
    # In place, it must reach anyone else who holds its input.
    if branch and callee.in_place and (branch.is_saved or not (branch.linear or branch.written)):
        return None
    return branch and branch.then(callee)


def _linear(plan: Plan, callee: Callee, x: Value) -> Operand | None:
    linear = _parameters(plan, callee, x)
    if linear and linear.bias and plan.goes_to(*Branch.TAKERS):
        if any(map(plan.wants, ("mlp", "residual", marks.DIVISOR))) and plan.dense(x):
            # One that does not accept x is called, and raises on its own line.
            return waiting_linear(plan, callee, x)
    if linear and callee.child and not callee.child.is_tracked:
        return linear.of(plan, x, linear.bias)
    consumes = linear.consumes if linear else _takes_recipes(plan, callee, x)
    return callee.called(plan, x, [recompute.consume]) if consumes else None


def _takes_recipes(plan: Plan, callee: Callee, x: Value) -> bool:
    """For any other linear layer. One that is swapped looks after itself and its children."""
    child = callee.child
    if plan.has_recipe(x) and not (child and children.mark(plan, child)):
        if child and children.is_leaf(plan, child):  # whose class tells
            if exposure.takes_no_recipe(plan.peek(callee.value)):
                return False
        elif isinstance(plan.peek(callee.value), nn.Module):
            if plan.holds("{}({})", exposure.takes_no_recipe, callee.value):
                return False
    return _consumes(plan, x, None)


def _consumes(plan: Plan, x: Value, weight: Value | None) -> bool:
    """Whether the layer would save x, which has a recipe. A frozen one saves no input."""
    if not plan.has_recipe(x):
        return False
    if weight and not plan.assumed and not plan.holds("{}.requires_grad", weight):
        return False
    plan.fused(marks.RECOMPUTE)
    return True


def waiting_linear(plan: Plan, callee: Callee, x: Value) -> Branch | None:
    """If it is a plain linear layer that is sure to accept x."""
    if not ((linear := _parameters(plan, callee, x)) and (input := plan.dense(x))):
        return None
    autocast, bias = plan.autocast(input), linear.bias
    for each in (plan.dense(value, parameter=True) for value in (linear.weight, bias) if value):
        if not each or each.device != input.device or not (autocast or each.dtype == input.dtype):
            return None
    weight = plan.let("{}.shape", linear.weight)
    if not plan.holds("{}[1:] == {}[-1:]", weight, input.shape):
        return None
    if bias and not plan.holds("{}.shape == {}[:1]", bias, weight):
        return None
    shape = plan.let("{}[:-1] + {}[:1]", input.shape, weight)
    return Branch(Facts(shape, autocast or input.dtype, input.ndim, input.device), input, linear)


def _parameters(plan: Plan, callee: Callee, x: Value) -> Linear | None:
    """Of a plain `nn.Linear`, if they are ordinary tensors."""
    if callee.child is None or not callee.is_plain:
        return None
    weight = children.attribute(plan, callee.child, "weight")
    bias = children.optional(plan, callee.child, "bias")
    plain = all(plan.holds("type({}) in {}", each, PLAIN) for each in (weight, bias) if each)
    return Linear(weight, bias, _consumes(plan, x, weight)) if plain else None
