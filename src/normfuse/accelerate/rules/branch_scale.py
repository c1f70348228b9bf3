"""A factor on a branch waits for the addition: DiT's gate, or a layer scale inline or as a child.

h = gate * self.fc(x)       h = Scaled(Branch(x, fc), gate)

It also waits across the permute with which a block of convolutions puts its channels back. A
linear layer's result is not divided by a setting of 1.
"""

import ast
import functools
from dataclasses import dataclass, replace

import torch

from normfuse.accelerate import marks
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Facts, Operand, Pending, Plan
from normfuse.accelerate.plan.sites import Decide
from normfuse.accelerate.recognize import children
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.accelerate.rules import head, scaled_sum
from normfuse.accelerate.rules.branch import Branch, as_branch
from normfuse.accelerate.rules.sums import KIND, Scaled, Sum


@dataclass(frozen=True, eq=False)
class _Moved(Pending):
    """`scaled.movedim(-1, 1)`."""

    TAKERS = frozenset(["sum", "call"])

    scaled: Scaled

    def compute(self, plan: Plan) -> Value:
        return plan.expression("{}.movedim(-1, 1)", self.scaled.compute(plan))


def on_product(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    if not (plan.goes_to(*Scaled.TAKERS) and plan.wants(KIND)):
        return None
    if plan.assumed and any(
        isinstance(x, Pending) and type(x) is not Branch for x in (left, right)
    ):
        return None  # a norm's own scale
    a, b = (plan.facts(each, parameter=True) for each in (left, right))
    if not (a and b):
        return None
    if plan.holds("{}.numel() < {}.numel()", a.shape, b.shape):
        return _scaled(plan, right, left, True)
    return (
        _scaled(plan, left, right, False)
        if plan.holds("{}.numel() > {}.numel()", a.shape, b.shape)
        else None
    )


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if callee.plays("scale") and callee.scale and plan.goes_to(*Scaled.TAKERS) and plan.wants(KIND):
        return _scaled(plan, x, callee.scale, False)
    return None


def _scaled(plan: Plan, x: Operand, factor: Operand, scale_first: bool) -> Scaled | None:
    scale, branch = plan.dense(factor, parameter=True), as_branch(plan, x)
    if not (
        scale and branch and plan.spreads(scale, like := branch.facts) and plan.in_order(scale)
    ):
        return None
    dtype = torch.promote_types(like.dtype, scale.dtype)
    return Scaled(Facts(like.shape, dtype, like.ndim, like.device), branch, scale, scale_first)


def on_sum(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    """Unless a norm may follow. If none then does, the `Sum` runs the same kernel."""
    for x, other in ((left, right), (right, left)):
        scaled = x.scaled if isinstance(x, _Moved) else x
        if not isinstance(scaled, Scaled) or isinstance(other, (Scaled, _Moved)):
            continue
        if (scaled is x and plan.goes_to(*Sum.TAKERS)) or not (residual := plan.dense(other)):
            return None
        return scaled_sum.added(plan, scaled.branch, scaled.scale, residual, scaled is not x)
    return None


def _permute(plan: Plan, x: Operand, *dims: Value) -> Operand:
    if not isinstance(x, Scaled) or not (plan.assumed or x.facts.ndim == len(dims)):
        return plan.call(plan.expression("{}.permute", plan.value(x)), *dims)
    shape = plan.let("{0}[:1] + {0}[-1:] + {0}[1:-1]", x.facts.shape)
    return _Moved(replace(x.facts, shape=shape), x)


def _quotient(otherwise: Decide, plan: Plan, x: Operand, divisor: Value) -> Operand:
    """Nobody else holds a linear layer's result, so it can stand for its copy.

    An activation may save its own.
    """
    if type(x) is Branch and x.linear and x.function == "identity" and not x.holder:
        if type(number := children.setting(plan, divisor)) in (int, float) and number == 1:
            plan.fused(marks.DIVISOR)
            return x
    return otherwise(plan, x, divisor)


def match(node: ast.expr, body: Body) -> Match | None:
    match node:
        case ast.BinOp(_, ast.Div(), ast.Attribute(ast.Name(id=body.self))):
            if found := head.match(node, body):  # it may also be a head's scale
                return found._replace(
                    decide=functools.partial(_quotient, found.decide), needs="any"
                )
        case ast.Call(ast.Attribute(x, "permute"), [_, _, _, *_] as dims, []):
            order = [each.value if isinstance(each, ast.Constant) else None for each in dims]
            if order == [0, len(dims) - 1, *range(1, len(dims) - 1)]:
                return Match("permute", _permute, [x, *dims], [x], needs="both")
    return None
