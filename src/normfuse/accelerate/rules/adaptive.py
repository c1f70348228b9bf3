"""A norm without parameters, with the scale and the shift that follow it, as one kernel.

    self.norm(x) * (1 + scale) + shift          adaptive_norm(x, scale, shift)
    sigmoid(scale) * self.norm(x) + shift       adaptive_norm(x, scale, shift, sigmoid=True)

An addition before the norm joins the same kernel.
"""

import ast
import functools
from dataclasses import dataclass

import torch

from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Facts, Operand, Pending, Plan
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.norms import Norm
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.accelerate.rules import add_norm, sums
from normfuse.accelerate.rules.branch import Branch
from normfuse.accelerate.rules.norm import Normed
from normfuse.accelerate.rules.sums import Sum
from normfuse.ops import checks
from normfuse.ops.adaptive import AdaptiveNorm
from normfuse.ops.scaled_add import AddAdaptiveNorm

KIND = "adaptive_norm"
_HAS_WEIGHT = "its norm has a weight of its own"
_MODULATION = Work(2, 0.3, saves=True)  # three operators, less what this kernel's route costs


@dataclass(frozen=True, eq=False)
class _OnePlus(Pending):
    TAKERS = frozenset(["product"])

    scale: Dense
    one: Value

    @property
    def can_wait(self) -> bool:
        return True

    def compute(self, plan: Plan) -> Value:
        return plan.expression("({} + {})", self.scale.value, self.one)


@dataclass(frozen=True, eq=False)
class _NormedSum(Pending):
    TAKERS = frozenset(["product"])

    total: Sum
    callee: Callee
    norm: Norm

    def compute(self, plan: Plan) -> Value:
        if h := plan.computed(self.total):
            return self.callee.called(plan, h)
        return add_norm.normalized(plan, self.total, self.norm)


@dataclass(frozen=True, eq=False)
class _Modulated(Pending):
    TAKERS = frozenset(["sum"])

    source: Normed | _NormedSum
    scale: Dense
    sigmoid: bool

    @property
    def can_wait(self) -> bool:
        return isinstance(self.source, Normed)

    def compute(self, plan: Plan, shift: Dense | None = None) -> Value:
        plan.fused(KIND)
        source, formula = self.source, self.source.norm.formula
        dtype = torch.promote_types(self.facts.dtype, (shift or self.facts).dtype)
        first = formula.center, formula.eps, self.sigmoid
        modulations = plan.once(plan.saved(self.scale)), shift.value if shift else None
        alone = plan.kernel(AdaptiveNorm, (*first, 0.0, False, dtype), None)
        # No kernel saves the shift, so a recipe must not hold one that is as large as the result.
        remakes = plan.is_worth_remaking(self.facts) and not (
            shift and plan.holds("{} == {}", shift.shape, self.facts.shape, assumed=False)
        )
        x = plan.saved(source.input) if isinstance(source, Normed) else plan.computed(source.total)
        if isinstance(source, Normed) or x:
            source.norm.note(plan)
            return (
                plan.remade(alone, self.facts, x, *modulations)
                if remakes
                else plan.run(alone, x, *modulations)
            )
        total, returns_sum = source.total, remakes or bool(source.total.holder)
        options = *first, 1.0, total.branch.dropout_p, returns_sum, None, dtype
        kernel = plan.kernel(AddAdaptiveNorm, options, None)
        results = plan.run(kernel, *total.operands(plan, source.norm), total.scale, *modulations)
        if not returns_sum:
            return results
        y, h = total.split(plan, results)
        return plan.remember(y, alone, h, *modulations) if remakes else y


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if not (isinstance(x, Sum) and plan.goes_to("product") and plan.wants(KIND)):
        return None
    if (norm := x.norm_for(plan, callee)) is None or not norm.is_bare:
        return None
    if add_norm.is_permuted(plan, x, norm):
        return None
    facts = Facts(x.facts.shape, norm.formula.out_dtype, x.facts.ndim, x.facts.device)
    return _NormedSum(facts, x, callee, norm)


def on_product(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    for x, factor in ((left, right), (right, left)):
        if isinstance(x, Branch) and x.kind == sums.KIND and isinstance(factor, _OnePlus):
            plan.left(KIND, _HAS_WEIGHT, for_good=True)
        if not isinstance(x, (Normed, _NormedSum)) or not plan.wants(KIND):
            continue
        if isinstance(factor, _OnePlus) and _takes(plan, x, factor.facts):
            return _modulated(x, factor.scale, False) if plan.in_order(factor.scale) else None
        if isinstance(factor, Branch) and factor.is_gate and factor.function == "sigmoid":
            if _takes(plan, x, factor.facts) and (factor.linear or plan.in_order(factor.input)):
                return _modulated(x, factor.past_linear(plan).input, True)
    return None


def on_sum(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    for x, other in ((left, right), (right, left)):
        if isinstance(x, _Modulated) and (shift := plan.dense(other, parameter=True)):
            if plan.spreads(shift, x.facts, whole_rows=True) and plan.in_order(shift):
                return x.compute(plan, shift)
    return None


def _takes(plan: Plan, x: Normed | _NormedSum, scale: Facts) -> bool:
    formula = x.norm.formula
    if not x.norm.is_bare:
        plan.left(KIND, _HAS_WEIGHT, for_good=True)
        return False
    if not x.norm.joins or not plan.spreads(scale, x.facts, whole_rows=True):
        return False
    source = x.input if isinstance(x, Normed) else x.total.facts
    # A norm with a wider result than torch's has digits that the kernel's result would lack.
    plan.autocast(source)
    usual = checks.torch_out_dtype(formula.center, source.dtype, source.device)
    if torch.promote_types(usual, formula.out_dtype) != usual:
        return False
    if not isinstance(x, Normed):
        return True
    if x.swaps or not (formula.layout == "dense" or plan.in_order(x.input)):
        return False
    return plan.pays(KIND, x.facts, x.norm.work.plus(_MODULATION))


def _modulated(x: Normed | _NormedSum, scale: Dense, sigmoid: bool) -> _Modulated:
    like = x.facts
    dtype = torch.promote_types(like.dtype, scale.dtype)
    return _Modulated(Facts(like.shape, dtype, like.ndim, like.device), x, scale, sigmoid)


def _one_plus(one_first: bool, plan: Plan, scale: Value, one: Value) -> Operand:
    if plan.wants(KIND) and (dense := plan.dense(scale, parameter=True)):
        return _OnePlus(dense, dense, one)
    return plan.expression("({1} + {0})" if one_first else "({0} + {1})", scale, one)


def match(node: ast.expr, body: Body) -> Match | None:
    """`1 + scale`. An index moves on to the scale."""
    match node:
        case ast.BinOp(ast.Constant(1) as one, ast.Add(), scale):
            return Match(
                "one plus", functools.partial(_one_plus, True), [scale, one], needs="taker"
            )
        case ast.BinOp(scale, ast.Add(), ast.Constant(1) as one):
            return Match(
                "one plus", functools.partial(_one_plus, False), [scale, one], needs="taker"
            )
        case ast.Subscript(inner, index, ast.Load()) if found := match(inner, body):
            scale, *rest = found.arguments
            indexed = ast.copy_location(ast.Subscript(scale, index, ast.Load()), node)
            return found._replace(arguments=[indexed, *rest])
    return None
