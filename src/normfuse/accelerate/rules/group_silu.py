"""GroupNorm, then SiLU: one kernel, which saves the norm's input alone.

self.act(self.norm(x))      group_norm(x, ..., activation="silu")
"""

from dataclasses import dataclass

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Operand, Pending, Plan
from normfuse.accelerate.recognize import norm_calls
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.group_norms import KIND, Groups


@dataclass(frozen=True, eq=False)
class _Grouped(Pending):
    TAKERS = frozenset(["call"])

    input: Dense
    callee: Callee
    groups: Groups

    def compute(self, plan: Plan) -> Value:
        if self.callee.child is None and (y := self.groups.run(plan, self.input, None)):
            plan.fused(KIND)
            return y
        return self.callee.called(plan, self.input.value)  # a module has a kernel of its own


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if isinstance(x, _Grouped) and callee.plays("silu"):
        if y := x.groups.run(plan, x.input, "silu"):
            plan.fused(KIND, "a SiLU that follows is fused too")
        return y
    if not norm_calls.is_group_norm(plan, callee) or (callee.child and not plan.goes_to("call")):
        return None
    if plan.wants(KIND) and (input := plan.dense(x)):
        groups = norm_calls.groups(plan, callee, input)
        return groups and _Grouped(input, input, callee, groups)
    return None
