"""An addition of channels-last images, then a norm of their channels: one kernel, over rows.

y = self.norm(a + b)        y = add_norm(a.movedim(1, -1), b.movedim(1, -1), ...).movedim(-1, 1)
"""

from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan.planning import Operand, Plan
from normfuse.accelerate.recognize import children, norms
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.recognize.children import Child
from normfuse.accelerate.rules import add_norm, channels_last
from normfuse.accelerate.rules.sums import KIND, Sum
from normfuse.ops.add import AddNorm

_NORM = "channel_norm"
_CHANNELS_FIRST = "its sum goes to a norm of channels, which takes it in only with channels_last"


def _is_marked(plan: Plan, child: Child) -> bool:
    return (mark := children.mark(plan, child)) is not None and plan.holds("{} in {}", _NORM, mark)


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    child = callee.child
    if not (isinstance(x, Sum) and callee.role == "other" and child and child.is_plain):
        return None
    # Any other child would be probed for each length of a sequence.
    if callee.arguments or not (plan.assumed or _is_marked(plan, child)):
        return None
    norm = norms.norm(plan, child, x.facts, axis=1)
    if not norm or not norm.joins or norm.formula.layout == "unknown" or x.leaks(plan):
        return None
    is_last = not (x.branch_first and x.branch.linear) and x.follows_first(plan)
    is_last = is_last and channels_last.holds(plan, x.first)
    if not (is_last and plan.alike(x.residual, x.facts)):
        plan.left(KIND, _CHANNELS_FIRST)
        return None
    if not plan.pays(KIND, x.facts, norm.work._replace(operators=norm.work.operators - 2)):
        return None
    plan.fused(KIND)
    norm.note(plan, Finding(_NORM, True))
    operands = (x.scaled or x.branch).compute(plan), x.residual.value
    rows = [plan.expression("{}.movedim(1, -1)", each) for each in operands]
    kernel = plan.kernel(AddNorm, add_norm.options(norm, 0.0, bool(x.holder)), None)
    results = plan.once(plan.run(kernel, *rows, None, norm.weight, norm.bias))
    if x.holder:
        x.give(plan, plan.expression("{}[1].movedim(-1, 1)", results))
    return plan.expression("{}[0].movedim(-1, 1)" if x.holder else "{}.movedim(-1, 1)", results)
