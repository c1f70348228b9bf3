"""An addition waits for a norm, with any bias, dropout and factor on its branch.

h = residual + gate * self.drop(self.fc(x))     h = Sum(Scaled(Branch(x, fc, p), gate), residual)

A kernel's results are contiguous. Where stock's are permuted in memory, those that the model goes
on using are copied to stock's strides.
"""

from dataclasses import dataclass

import torch

from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Facts, Operand, Pending, Plan
from normfuse.accelerate.recognize import norm_calls
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.norms import Norm
from normfuse.accelerate.rules import scaled_sum
from normfuse.accelerate.rules.branch import DROPOUT, Branch, as_branch
from normfuse.runtime import strides

KIND = "residual"
NO_NORM = "none of its sums goes straight to a norm"
_OPERATOR = Work(1, 0.1)


@dataclass(frozen=True, eq=False)
class Scaled(Pending):
    """`scale * branch`, where the scale broadcasts."""

    TAKERS = frozenset(["sum", "permute", "call"])  # which may be stochastic depth, at no rate

    branch: Branch
    scale: Dense
    scale_first: bool

    def compute(self, plan: Plan) -> Value:
        template = "({1} * {0})" if self.scale_first else "({0} * {1})"
        return plan.expression(template, self.branch.compute(plan), self.scale.value)


@dataclass(frozen=True, eq=False)
class Sum(Pending):
    TAKERS, SHARES = frozenset(["call", "reshape"]), True

    branch: Branch
    scaled: Scaled | None  # the same branch, if it has a factor
    residual: Dense  # of the branch's shape, or broadcast to it
    branch_first: bool  # the order of the operands decides the result's strides

    def compute(self, plan: Plan) -> Value:
        if self.scaled:
            if y := scaled_sum.added(plan, self.branch, self.scaled.scale, self.residual):
                return y
        plan.left(KIND, NO_NORM, for_good=True)
        template = "({0} + {1})" if self.branch_first else "({1} + {0})"
        return plan.expression(
            template, (self.scaled or self.branch).compute(plan), self.residual.value
        )

    @property
    def scale(self) -> Value | None:
        return self.scaled.scale.value if self.scaled else None

    @property
    def first(self) -> Dense:
        return self.branch.input if self.branch_first else self.residual

    def norm_for(self, plan: Plan, callee: Callee) -> Norm | None:
        """The callee's norm, if one kernel is to compute it with the sum."""
        norm = norm_calls.norm(plan, callee, self.facts)
        if not norm or not norm.joins or self.leaks(plan):
            return None
        if reason := self._layout_obstacle(plan, norm):
            plan.left(KIND, reason)
            return None
        work, drops = norm.work.plus(_OPERATOR), self.branch.dropout_p > 0
        work = work.plus(_OPERATOR) if self.scaled else work
        return (
            norm
            if plan.pays(KIND, self.facts, work.plus(DROPOUT) if drops else work, drops)
            else None
        )

    def leaks(self, plan: Plan) -> bool:
        if leaks := bool(self.holder and plan.setting.leaks and plan.setting.leaks(plan)):
            plan.left(KIND, "its sum is also returned, passed on or changed", for_good=True)
        return leaks

    def permuted_like(self, plan: Plan) -> Dense | None:
        """Unless the sum is contiguous: its first operand, whose order torch gives it."""
        first = self.first
        if self.branch.is_contiguous(plan) and (self.branch_first or plan.in_order(first)):
            return None
        return None if self.follows_first(plan) and plan.in_order(first) else first

    def follows_first(self, plan: Plan) -> bool:
        """Whether that operand alone decides. Where it is broadcast, the next one has a say."""
        if self.branch_first and self.scaled and self.scaled.scale_first:
            if self.scaled.scale.ndim > 1:
                return False
        question = "{0}.shape == {1} and 0 not in {0}.stride()"
        return plan.holds(question, self.first.value, self.facts.shape)

    def _layout_obstacle(self, plan: Plan, norm: Norm) -> str:
        layout = norm.formula.layout
        if (layout == "dense" and not self.holder) or not self.permuted_like(plan):
            return ""
        if layout == "unknown" or not self.follows_first(plan):
            return "its sum is not contiguous; call contiguous() on the stream before the layers"
        if not (plan.grad or self.scaled or self.branch.dropout_p):  # the copies would lose
            return "its sum is permuted in memory, where a kernel pays only in training"
        return ""

    def as_stock(self, plan: Plan, result: Value) -> Value:
        """A kernel's result, with the strides of stock's sum."""
        first = self.permuted_like(plan)
        return plan.call(strides.as_elementwise, result, first.value) if first else result

    def operands(self, plan: Plan, norm: Norm) -> list[Value | None]:
        """Those that every add norm takes for the sum: input, residual and input_bias."""
        plan.fused(KIND)
        norm.note(plan)
        x, bias = self.branch.without_bias(plan)
        return [x, self.residual.value, bias]

    def split(self, plan: Plan, results: Value) -> tuple[Value, Value]:
        """An add norm's y and its sum, which the model is given if it uses that again."""
        results = plan.once(results)
        y, h = (plan.expression("{}[{}]", results, place) for place in (0, 1))
        self.give(plan, self.as_stock(plan, h) if self.holder else h)
        return y, h

    def give(self, plan: Plan, h: Value) -> None:
        if self.holder:
            trains = self.branch.trains(plan) or plan.trains(self.residual.value, self.scale)
            # The norm's parameters would give it a gradient that stock's sum lacks.
            plan.give(
                self.holder, plan.expression("{}.detach()", h) if plan.grad and not trains else h
            )


def on_sum(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    if not (plan.goes_to(*Sum.TAKERS) and plan.wants(KIND)):
        plan.left(KIND if plan.assumed else None, NO_NORM, for_good=True)
        return None
    orders = [(left, right, True), (right, left, False)]
    right_first = isinstance(right, (Branch, Scaled)) and not isinstance(left, Scaled)
    for x, other, first in orders[::-1] if right_first else orders:
        scaled = x if isinstance(x, Scaled) else None
        branch, residual = scaled.branch if scaled else as_branch(plan, x), plan.dense(other)
        if not (branch and residual):
            return None
        like = (scaled or branch).facts
        if plan.alike(residual, like) or plan.spreads(residual, like, whole_rows=True):
            dtype = torch.promote_types(like.dtype, residual.dtype)
            return Sum(
                Facts(like.shape, dtype, like.ndim, like.device), branch, scaled, residual, first
            )
    return None
