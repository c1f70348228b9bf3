"""A linear layer and a dropout wait for what follows, which may take over the bias and the mask.

    h = self.dense(x)               h = Branch(x, dense)
    h = self.dropout(h)             h = Branch(x, dense, p)

A linear layer of any class saves its input's recipe, if that has one, in place of the input.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Facts, Operand, Pending, Plan
from normfuse.accelerate.recognize import children
from normfuse.accelerate.recognize.callees import FUNCTIONS, GATES, GELUS, Callee
from normfuse.ops.activation import Activation
from normfuse.runtime import recompute
from normfuse.runtime.watchers import PLAIN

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

    TAKERS = frozenset(["call", "sum", "product"])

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
        is_gelu, kind = function in GELUS.values(), self._reported
        if not (self.written and plan.wants(self.kind)) or function == "sigmoid":
            return False
        if function == "silu" or (function == "relu" and not p):
            name = {"silu": "SiLU", "relu": "ReLU"}[function]
            plan.left(kind, f"it has {name}, with no gate that a kernel takes", for_good=True)
        elif on_gpu and not is_gelu:
            plan.left(kind, "on a GPU, ReLU and dropout are left to torch")
        elif not self.is_contiguous(plan):  # as the kernel's result would be
            plan.left(kind, "its activation's input is not contiguous")
        else:
            # torch's own GELU runs at memory speed. What is left to win is memory.
            operators = self.written[0].operators if function != "identity" else 0
            work = Work(operators, 0.3 * max(operators - 1, 0.03), saves=is_gelu)
            return plan.pays(kind, self.facts, work.plus(DROPOUT) if p else work, drops=p > 0)
        return False

    @property
    def _reported(self) -> str | None:
        """A dropout on its own makes no MLP."""
        return self.kind if self.function != "identity" or self.is_saved else None

    def _fused(self, plan: Plan) -> Value:
        plan.fused(self._reported)
        function, p = self.function, self.dropout_p
        x, bias = self.without_bias(plan)
        if function != "identity" and not self.linear:
            x = plan.saved(self.input)
        if function == "relu" and not self.linear:  # stock saves its result, and not its input
            x, function = self.written[0].called(plan, self.input.value), "identity"
        kernel = plan.kernel(Activation, (function, p), self.facts)
        keeps = self.function != "identity" or self.is_saved
        if keeps or (not (self.linear or self.input.is_fresh) and plan.has_recipe(x)):
            return plan.remade(kernel, self.facts, x, bias, drops=p > 0)
        return plan.run(kernel, x, bias)


def fresh(like: Facts, value: Value) -> Dense:
    return Dense(like.shape, like.dtype, like.ndim, like.device, value, is_fresh=True)


def of(plan: Plan, x: Operand) -> Branch | None:
    """With nothing in it yet."""
    return (dense := plan.dense(x)) and Branch(dense, dense)


def as_branch(plan: Plan, x: Operand) -> Branch | None:
    """With any linear layer and dropout that an add norm can take over."""
    return x if isinstance(x, Branch) and x.function == "identity" else of(plan, x)


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if callee.plays("identity"):
        return plan.real(x) if isinstance(x, Pending) and x.holder else x
    if callee.role == "linear":
        return _linear(plan, callee, plan.real(x))
    if not callee.plays("dropout") or not (plan.wants("mlp") or plan.wants("residual")):
        return None
    branch = x if isinstance(x, Branch) and not x.dropout_p else of(plan, x)
    # In place, it must reach anyone else who holds its input.
    if branch and callee.in_place and (branch.is_saved or not (branch.linear or branch.written)):
        return None
    return branch and branch.then(callee)


def _linear(plan: Plan, callee: Callee, x: Value) -> Operand | None:
    linear = _parameters(plan, callee) if callee.is_plain else None
    # A frozen weight needs no input for backward.
    consumes = plan.has_recipe(x) and (not linear or plan.holds("{}.requires_grad", linear.weight))
    if consumes:
        plan.fused("mlp")
    if linear and linear.bias and plan.goes_to(*Branch.TAKERS):
        if (plan.wants("mlp") or plan.wants("residual")) and (input := plan.dense(x)):
            if facts := _result(plan, input, linear.weight, linear.bias):
                return Branch(facts, input, linear._replace(consumes=consumes))
            linear = None
    if linear and callee.child and not callee.child.is_tracked:
        return linear._replace(consumes=consumes).of(plan, x, linear.bias)
    return callee.called(plan, x, [recompute.consume]) if consumes else None


def _parameters(plan: Plan, callee: Callee) -> Linear | None:
    """Of a plain `nn.Linear`, if they are ordinary tensors."""
    if callee.child is None:
        return None
    weight = children.attribute(plan, callee.child, "weight")
    bias = children.optional(plan, callee.child, "bias")
    plain = all(plan.holds("type({}) in {}", each, PLAIN) for each in (weight, bias) if each)
    return Linear(weight, bias, False) if plain else None


def _result(plan: Plan, x: Dense, weight: Value, bias: Value) -> Facts | None:
    """If the layer is sure to accept x. If not, it is called, and raises on its own line."""
    w, b = (plan.dense(each, parameter=True) for each in (weight, bias))
    if not (w and b and x.device == w.device == b.device):
        return None
    autocast = plan.autocast(x)
    if not (autocast or x.dtype == w.dtype == b.dtype):
        return None
    if not plan.holds("{} == {} + {}[-1:] and {}.ndim == 1", w.shape, b.shape, x.shape, bias):
        return None
    return Facts(plan.let("{}[:-1] + {}", x.shape, b.shape), autocast or x.dtype, x.ndim, x.device)
