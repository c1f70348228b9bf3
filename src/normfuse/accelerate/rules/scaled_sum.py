"""An addition with a factor on its branch, which no norm takes: one kernel.

h = residual + gate * self.fc(x)        h = scaled_add(x @ w, residual, bias, gate)
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn

from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Plan
from normfuse.accelerate.recognize import norm_calls
from normfuse.accelerate.rules import channels_last
from normfuse.accelerate.rules.branch import Branch, fresh
from normfuse.ops.branch_add import ScaledAdd, layout_for

KIND = "residual"
_WORK = Work(2, 0.3)


def added(
    plan: Plan, branch: Branch, scale: Dense, residual: Dense, is_moved: bool = False
) -> Value | None:
    """The scale broadcasts to the branch. If that `is_moved`, its columns become channels."""
    like, shape = branch.facts, branch.facts.shape
    if plan.assumed and not _is_likely(plan, branch, scale):
        return None
    moved = plan.let("{0}[:1] + {0}[-1:] + {0}[1:-1]", shape) if is_moved else shape
    if not (plan.wants(KIND) and plan.alike(residual, replace(like, shape=moved))):
        return None
    is_last = not (is_moved or branch.linear) and channels_last.holds(plan, branch.input)
    if is_moved or is_last:
        agrees = (is_last or branch.is_contiguous(plan)) and channels_last.holds(plan, residual)
    else:
        agrees = branch.is_contiguous(plan) and plan.is_contiguous(residual)
    if not (agrees or plan.assumed) or (is_last and branch.written):
        plan.left(KIND, "its scaled sum's operands are not both contiguous, or both channels last")
        return None
    if not plan.holds("{}({}, {}, {})", _has_rows, scale.shape, shape, is_last):
        plan.left(KIND, "its branch's factor is no row along the innermost dimension in memory")
        return None
    if plan.trains(residual.value, scale.value) and not branch.trains(plan):
        plan.left(KIND, "its scaled branch needs no gradient, so stock saves less")
        return None
    if not plan.pays(KIND, like, _WORK):
        return None
    plan.fused(KIND)

    if branch.written:  # a dropout
        branch = Branch(like, fresh(like, plan.once(branch.compute(plan))))
    x, bias = branch.without_bias(plan)
    factor = plan.saved(scale)
    if plan.trains(scale.value) and not branch.linear:
        x = plan.saved(branch.input)
    if is_last:
        x = channels_last.as_rows(plan, replace(branch.input, value=x)).value
        padded = f"{{}}[{'None, ' * (like.ndim - scale.ndim)}...].movedim(1, -1)"
        factor = plan.expression(padded, factor)
    rows = channels_last.as_rows(plan, residual) if is_moved or is_last else residual
    dtype = functools.reduce(torch.promote_types, (like.dtype, scale.dtype, residual.dtype))
    y = plan.run(plan.kernel(ScaledAdd, (dtype,), None), x, rows.value, bias, factor)
    return channels_last.restored(plan, y) if is_moved or is_last else y


@functools.lru_cache(256)
def _has_rows(scale: tuple[int, ...], shape: tuple[int, ...], is_last: bool) -> bool:
    sizes = (1,) * (len(shape) - len(scale)) + tuple(scale)
    if is_last:
        if {*sizes[2:]} != {1}:  # its own order could then decide the product's
            return False
        sizes, shape = ((each[0], *each[2:], each[1]) for each in (sizes, shape))
    return shape[-1] > 1 and layout_for(sizes, shape) is not None


def _is_likely(plan: Plan, branch: Branch, scale: Dense) -> bool:
    """Before a model has run, any `a * b + c` might be one. A layer's block mostly is."""
    module: nn.Module = plan.peek(plan.module)
    factors = plan.peek(scale.value), plan.peek(branch.input.value)
    if branch.linear or any(isinstance(x, Tensor) for x in (*factors, *module.parameters(False))):
        return True
    found = (plan.let("{}", child) for child in module.children())
    return any(norm_calls.callee(plan, each, (), ()).role == "norm" for each in found)
