"""A module, a method or a function that is a whole gate: one kernel in place of its call.

h = self.geglu(self.fc(x))      h = packed_glu(fc(x), "gelu")
"""

from torch import nn

from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.planning import Dense, Operand, Plan
from normfuse.accelerate.probe.memo import Memo
from normfuse.accelerate.recognize import callees, children, gates
from normfuse.accelerate.recognize.callees import Callee

_gates = Memo[gates.Gate]()
_ASSUMED = 3, 64  # an input's rank and width, before the model has run


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if not (callee.plays("gate") and callee.code and plan.wants("mlp")):
        return None
    if (input := plan.dense(x)) is None or (gate := _gate(plan, callee, input)) is None:
        return None
    kind = None if gate.options[0] == "sigmoid" else "mlp"  # which mostly gates something else
    if not plan.is_contiguous(input):
        plan.left(kind, "its gate's input is not contiguous")
        return None
    if not plan.pays(kind, input, Work(gate.operators, 0.05 * gate.operators, saves=True)):
        return None
    plan.fused(kind)
    return plan.remade(plan.kernel(gate.kind, gate.options, input), input, plan.saved(input))


def _gate(plan: Plan, callee: Callee, x: Dense) -> gates.Gate | None:
    assert callee.code
    function, holder = callee.code
    ndim, width = _ASSUMED if plan.assumed else (x.ndim, plan.fixed("{}[-1]", x.shape))
    call = gates.Call(holder is not None, callees.autocast_on_gpu(plan), ndim, width, x.dtype)
    verdict = _gates.get(
        plan.peek(holder.value if holder else plan.module), function, call, gates.probe
    )
    for value in children.guarded(plan, holder, verdict).values():
        if isinstance(plan.peek(value), nn.Module):  # which the probe ran without its hooks
            if not (child := children.child(plan, value)) or not child.is_plain or child.is_tracked:
                plan.left("mlp", "its gate's activation has a hook, so it is called")
                return None
    if isinstance(verdict.found, str):
        plan.left("mlp", f"no kernel takes its gate: {verdict.found}", for_good=True)
        return None
    gate: gates.Gate = verdict.found
    return gate
