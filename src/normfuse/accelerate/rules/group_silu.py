"""GroupNorm, then SiLU: one kernel, which saves the norm's input alone.

self.act(self.norm(x))      group_norm(x, ..., activation="silu")
"""

from dataclasses import dataclass

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Operand, Pending, Plan
from normfuse.accelerate.recognize import group_norms
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.group_norms import KIND, Groups


@dataclass(frozen=True, eq=False)
class _Grouped(Pending):
    TAKERS = frozenset(["call"])

    input: Dense
    callee: Callee
    groups: Groups

    def compute(self, plan: Plan) -> Value:
        return self.callee.called(plan, self.input.value)


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if isinstance(x, _Grouped) and callee.plays("silu"):
        if y := x.groups.run(plan, x.input, "silu"):
            plan.fused(KIND, "a SiLU that follows is fused too")
        return y
    child = callee.child
    if not (child and child.is_plain and child.forward is group_norms.FORWARD) or callee.arguments:
        return None
    if plan.goes_to("call") and plan.wants(KIND) and (input := plan.dense(x)):
        return (groups := group_norms.groups(plan, child, input)) and _Grouped(
            input, input, callee, groups
        )
    return None
