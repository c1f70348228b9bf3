"""A factor on a branch waits for the addition: DiT's gate, or a layer scale inline or as a child.

h = gate * self.fc(x)       h = Scaled(Branch(x, fc), gate)
"""

import torch

from normfuse.accelerate.plan.planning import Facts, Operand, Plan
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.rules.branch import as_branch
from normfuse.accelerate.rules.sums import KIND, Scaled


def on_product(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    if not (plan.goes_to("sum") and plan.wants(KIND)):
        return None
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
    if callee.plays("scale") and callee.scale and plan.goes_to("sum", "call") and plan.wants(KIND):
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
