"""An addition waits for a norm, with any bias, dropout and factor on its branch.

h = residual + gate * self.drop(self.fc(x))     h = Sum(Scaled(Branch(x, fc, p), gate), residual)
"""

from dataclasses import dataclass

import torch

from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Facts, Operand, Pending, Plan
from normfuse.accelerate.recognize import norms
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.norms import Norm
from normfuse.accelerate.rules.branch import DROPOUT, Branch, as_branch

KIND = "residual"
NO_NORM = "none of its sums goes straight to a norm"
_OPERATOR = Work(1, 0.1)


@dataclass(frozen=True, eq=False)
class Scaled(Pending):
    """`scale * branch`, where the scale broadcasts."""

    TAKERS = frozenset(["sum", "call"])  # which may be an identity, as stochastic depth often is

    branch: Branch
    scale: Dense
    scale_first: bool

    def compute(self, plan: Plan) -> Value:
        template = "({1} * {0})" if self.scale_first else "({0} * {1})"
        return plan.expression(template, self.branch.compute(plan), self.scale.value)


@dataclass(frozen=True, eq=False)
class Sum(Pending):
    TAKERS, SHARES = frozenset(["call"]), True

    branch: Branch
    scaled: Scaled | None  # the same branch, if it has a factor
    residual: Dense  # of the branch's shape, or broadcast to it
    branch_first: bool  # the order of the operands decides the result's strides

    def compute(self, plan: Plan) -> Value:
        plan.left(KIND, NO_NORM, for_good=True)
        template = "({0} + {1})" if self.branch_first else "({1} + {0})"
        return plan.expression(
            template, (self.scaled or self.branch).compute(plan), self.residual.value
        )

    @property
    def scale(self) -> Value | None:
        return self.scaled.scale.value if self.scaled else None

    def norm_for(self, plan: Plan, callee: Callee) -> Norm | None:
        """The callee's norm, if one kernel is to compute it with the sum."""
        norm = callee.plays("norm") and callee.child and norms.norm(plan, callee.child, self.facts)
        if not norm or not norm.joins:
            return None
        if self.holder and plan.setting.leaks and plan.setting.leaks(plan):
            plan.left(KIND, "its sum is also returned, passed on or changed", for_good=True)
            return None
        dense = self.branch.is_contiguous(plan) and (
            self.branch_first or plan.is_contiguous(self.residual)
        )
        if not (dense or (norm.formula.layout == "dense" and not self.holder)):
            plan.left(KIND, "its sum is not contiguous")
            return None
        work, drops = norm.work.plus(_OPERATOR), self.branch.dropout_p > 0
        work = work.plus(_OPERATOR) if self.scaled else work
        return (
            norm
            if plan.pays(KIND, self.facts, work.plus(DROPOUT) if drops else work, drops)
            else None
        )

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
        if self.holder:
            trains = self.branch.trains(plan) or plan.trains(self.residual.value, self.scale)
            # The norm's parameters would give it a gradient that stock's sum lacks.
            plan.give(
                self.holder, plan.expression("{}.detach()", h) if plan.grad and not trains else h
            )
        return y, h


def on_sum(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    if not (plan.goes_to("call") and plan.wants(KIND)):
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
