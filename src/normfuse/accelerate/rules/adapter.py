"""A low-rank update is added by its own matrix product, with no pass to scale it or to add it.

y + lora_B(lora_A(x)) * scaling     torch.addmm(y, lora_A(x), B.T, alpha=scaling)
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Operand, Pending, Plan
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.rules import branch
from normfuse.accelerate.rules.branch import ADAPTER as KIND
from normfuse.accelerate.rules.branch import Branch
from normfuse.runtime.private.saving import own_view


@dataclass(frozen=True, eq=False)
class _Update(Pending):
    TAKERS = frozenset(["sum"])

    product: Branch
    scaling: Value

    def compute(self, plan: Plan) -> Value:
        return plan.expression("({} * {})", self.product.compute(plan), self.scaling)


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if callee.role == "linear" and plan.goes_to("product") and "sum" in plan.setting.reaches:
        return branch.waiting_linear(plan, callee, plan.real(x)) if plan.wants(KIND) else None
    return None


def on_product(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    for x, number in ((left, right), (right, left)):
        if isinstance(x, Branch) and x.linear and not (x.linear.bias or x.written):
            if isinstance(number, Value) and plan.holds(
                "type({}) in (int, float)", number, assumed=False
            ):
                return _Update(x.facts, x, number) if plan.wants(KIND) else None
    return None


def on_sum(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    for update, other in ((right, left), (left, right)):
        if isinstance(update, _Update) and update.product.linear and (y := plan.dense(other)):
            dtype = update.facts.dtype
            fits = y.dtype == dtype or (dtype == torch.float32 and not plan.autocast(y))
            if fits and plan.alike(y, update.facts) and plan.is_contiguous(y):
                plan.fused(KIND)
                operands = update.product.input.value, update.product.linear.weight, update.scaling
                return plan.call(_updated, y.value, *operands, dtype)
    return None


def _updated(y: Tensor, thin: Tensor, weight: Tensor, scaling: float, dtype: torch.dtype) -> Tensor:
    rows, thin = y.view(-1, y.shape[-1]), thin.reshape(-1, thin.shape[-1])
    if y.dtype == dtype:
        return own_view(torch.addmm(rows, thin, weight.t(), alpha=scaling), y.shape)
    return own_view(rows.to(dtype).addmm_(thin, weight.t(), alpha=scaling), y.shape)
