"""An addition of channels-last images, then a norm of their channels: one kernel, over rows.

y = self.norm(a + b)        y = add_norm(a.movedim(1, -1), b.movedim(1, -1), ...).movedim(-1, 1)
"""

from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan.planning import Operand, Plan
from normfuse.accelerate.recognize import norms
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.rules import add_norm
from normfuse.accelerate.rules.sums import KIND, Sum
from normfuse.ops.add import AddNorm

_CHANNELS_FIRST = "its sum goes to a norm of channels, which takes it in only with channels_last"


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    child = callee.child
    if not (isinstance(x, Sum) and callee.role == "other" and child and child.is_plain):
        return None
    norm = None if callee.arguments else norms.norm(plan, child, x.facts, axis=1)
    if not norm or not norm.joins or norm.formula.layout == "unknown" or x.leaks(plan):
        return None
    is_last = not (x.branch_first and x.branch.linear) and x.follows_first(plan)
    is_last = is_last and plan.holds("{}.movedim(1, -1).is_contiguous()", x.first.value)
    if not (is_last and plan.alike(x.residual, x.facts)):
        plan.left(KIND, _CHANNELS_FIRST)
        return None
    if not plan.pays(KIND, x.facts, norm.work._replace(operators=norm.work.operators - 2)):
        return None
    plan.fused(KIND)
    norm.note(plan, Finding("channel_norm", True))
    operands = (x.scaled or x.branch).compute(plan), x.residual.value
    rows = [plan.expression("{}.movedim(1, -1)", each) for each in operands]
    kernel = plan.kernel(AddNorm, add_norm.options(norm, 0.0, bool(x.holder)), None)
    results = plan.once(plan.run(kernel, *rows, None, norm.weight, norm.bias))
    if x.holder:
        x.give(plan, plan.expression("{}[1].movedim(-1, 1)", results))
    return plan.expression("{}[0].movedim(-1, 1)" if x.holder else "{}.movedim(-1, 1)", results)
