"""A norm as one kernel, which may wait for a product or a rotary helper that takes it in.

q = self.q_norm(q).transpose(1, 2)      q = Normed(q, q_norm, [(1, 2)])
"""

import ast
from dataclasses import dataclass, replace

from normfuse.accelerate.marks import FORK, Finding
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import TOO_SMALL, Dense, Facts, Operand, Pending, Plan
from normfuse.accelerate.recognize import norm_calls, norms
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.norms import Norm
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.ops.plain import PlainNorm
from normfuse.runtime import forks


@dataclass(frozen=True, eq=False)
class Normed(Pending):
    """`norm(input)`, and then transposes that leave the last dimension where it is."""

    TAKERS = frozenset(["product", "rotary", "transpose"])

    callee: Callee
    norm: Norm
    input: Dense
    viewed: Dense  # the input, with those transposes
    swaps: tuple[tuple[int, int], ...] = ()
    notes: Value | None = None  # if the forward may go on to add the input to something

    @property
    def can_wait(self) -> bool:
        return True

    def compute(self, plan: Plan) -> Value:
        child, norm = self.callee.child, self.norm
        y = None if child and child.is_tracked else alone(plan, norm, self.input, self.notes)
        if y is None and child and not child.is_tracked and norms.TORCH.get(child.forward):
            operands = self.input.value, norm.columns, norm.weight, norm.bias, norm.formula.eps
            y = plan.call(norms.FUNCTIONS[True], *operands)
        y = y or self.callee.called(plan, self.input.value)
        for dims in self.swaps:
            y = plan.expression("{}.transpose({}, {})", y, *dims)
        return y


def alone(plan: Plan, norm: Norm, x: Dense, notes: Value | None = None) -> Value | None:
    """The norm's own kernel. None if the module's code is to run."""
    formula = norm.formula
    if formula.ours or not (norm.mark or plan.assumed):
        return None
    in_order = formula.layout == "dense" or plan.in_order(x)
    permuted = "{0}.stride(-1) == 1 and 0 not in {0}.stride()"
    if not (in_order or (formula.layout == "input" and plan.holds(permuted, x.value))):
        _declined(plan, norm, "its input's strides are unusual")
        return None
    if not plan.pays(None, x, norm.work):
        _declined(plan, norm, TOO_SMALL)
        return None
    norm.note(plan)
    operands = plan.saved(x), norm.weight, norm.bias
    if not in_order or formula.rounding not in ("once", "normalized"):
        return plan.call(formula.over_rows if in_order else formula.in_order_of, *operands)
    held, is_watched = kernel(plan, norm, x), plan.mode and plan.mode.is_watched
    if not (notes and plan.wants(FORK) and not is_watched and plan.trains(x.value)):
        return plan.remade(held, x, *operands)
    plan.fused(FORK)
    held, operands = plan.once(held), (plan.once(operands[0]), *operands[1:])
    y = plan.call(forks.forked, notes, held, x.value, *operands)
    return plan.remember(y, held, *operands) if plan.is_worth_remaking(x) else y


def kernel(plan: Plan, norm: Norm, x: Facts) -> Value:
    formula = norm.formula
    options = norm.columns, formula.center, formula.eps, *norm.options, formula.out_dtype, False
    return plan.kernel(PlainNorm, options, x)


def _declined(plan: Plan, norm: Norm, reason: str) -> None:
    norm.note(plan, Finding(norms.KINDS[norm.formula.center], True, reason, idle=True))


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if not (callee.plays("norm") and (input := plan.dense(x))):
        return None
    if (norm := norm_calls.norm(plan, callee, input)) is None:
        return None
    facts = Facts(input.shape, norm.formula.out_dtype, input.ndim, input.device)
    return Normed(facts, callee, norm, input, input)


def _transpose(plan: Plan, x: Operand, first: Value, second: Value) -> Operand:
    dims = plan.peek(first), plan.peek(second)  # constants
    ndim = 4 if plan.assumed or not isinstance(x, Normed) else x.facts.ndim
    if not isinstance(x, Normed) or not all(-ndim <= dim < ndim - 1 and dim != -1 for dim in dims):
        return plan.expression("{}.transpose({}, {})", plan.value(x), first, second)
    value = plan.once(plan.expression("{}.transpose({}, {})", x.viewed.value, *dims))
    viewed = replace(x.viewed, value=value, shape=plan.once(plan.expression("{}.shape", value)))
    facts = replace(x.facts, shape=viewed.shape)
    return replace(x, facts=facts, viewed=viewed, swaps=(*x.swaps, dims))


def match(node: ast.expr, body: Body) -> Match | None:
    match node:
        case ast.Call(
            ast.Attribute(x, "transpose"), [ast.Constant(int()), ast.Constant(int())] as dims, []
        ):
            return Match("transpose", _transpose, [x, *dims], [x], needs="both")
    return None
