"""An addition, then a norm: one kernel, which takes a waiting bias, dropout and factor too.

    h = residual + self.drop(self.fc(x))        y, h = add_norm(x @ w, residual, bias, p, ...)
    y = self.norm(h)

The kernel returns the sum only if the model uses it again.
"""

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Facts, Operand, Plan
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.norms import Norm
from normfuse.accelerate.rules import branch
from normfuse.accelerate.rules.branch import Branch
from normfuse.accelerate.rules.norm import kernel as plain_kernel
from normfuse.accelerate.rules.sums import KIND, Sum
from normfuse.ops.add import AddNorm
from normfuse.ops.scaled_add import ScaledAddNorm


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if not isinstance(x, Sum) or (norm := x.norm_for(plan, callee)) is None:
        return None
    y = normalized(plan, x, norm)
    if is_permuted(plan, x, norm):
        return x.as_stock(plan, y)
    if not (plan.goes_to("product") or (plan.goes_to("call") and not x.holder)):
        return y
    facts = Facts(x.facts.shape, norm.formula.out_dtype, x.facts.ndim, x.facts.device)
    return Branch(facts, branch.fresh(facts, plan.once(y)), kind=KIND)  # a dropout may follow


def is_permuted(plan: Plan, total: Sum, norm: Norm) -> bool:
    """Whether stock's y is."""
    return norm.formula.layout != "dense" and total.permuted_like(plan) is not None


def options(norm: Norm, dropout_p: float, returns_sum: bool) -> tuple[object, ...]:
    formula = norm.formula
    return (
        formula.center, formula.eps, 1.0, dropout_p, returns_sum, None,
        *norm.options, formula.out_dtype, formula.save_output,
    )  # fmt: skip


def normalized(plan: Plan, total: Sum, norm: Norm) -> Value:
    formula, operands = norm.formula, total.operands(plan, norm)
    # y can be made again from the sum, which the kernel then saves in place of a tensor of its own.
    remakes = not formula.save_output and plan.is_worth_remaking(total.facts)
    returns_sum = remakes or bool(total.holder)
    settings = options(norm, total.branch.dropout_p, returns_sum)
    if total.scaled:
        kernel = plan.kernel(ScaledAddNorm, settings, None)
        operands.append(total.scale)
    else:
        alike = plan.alike(total.residual, total.facts)
        kernel = plan.kernel(AddNorm, settings, total.facts if alike else None)
    results = plan.run(kernel, *operands, norm.weight, norm.bias)
    if not returns_sum:
        return results
    y, h = total.split(plan, results)
    return (
        plan.remember(y, plain_kernel(plan, norm, total.facts), h, norm.weight, norm.bias)
        if remakes
        else y
    )
