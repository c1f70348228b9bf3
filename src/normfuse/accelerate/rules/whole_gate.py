"""A module, a method or a function that is a whole gate: one kernel in place of its call.

h = self.geglu(self.fc(x))      h = packed_glu(fc(x), "gelu")
"""

import re

from torch import nn

from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.planning import Dense, Operand, Plan
from normfuse.accelerate.probe import code
from normfuse.accelerate.probe.memo import Memo
from normfuse.accelerate.recognize import callees, children, gates
from normfuse.accelerate.recognize.callees import Callee, Code

_gates = Memo[gates.Gate]()
_ACTIVATES = re.compile(r"silu|gelu|sigmoid|\bact")


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if not (callee.plays("gate") and callee.code and plan.wants("mlp")):
        return None
    if (input := plan.dense(x)) is None or (gate := _gate(plan, callee.code, input)) is None:
        return None
    kind = None if gate.options[0] == "sigmoid" else "mlp"  # which mostly gates something else
    if not plan.is_contiguous(input):
        plan.left(kind, "its gate's input is not contiguous")
        return None
    if not plan.pays(kind, input, Work(gate.operators, 0.05 * gate.operators, saves=True)):
        return None
    plan.fused(kind)
    return plan.remade(plan.kernel(gate.kind, gate.options, input), input, plan.saved(input))


def _gate(plan: Plan, runs: Code, x: Dense) -> gates.Gate | None:
    (function, holder), on_gpu = runs, callees.autocast_on_gpu(plan)
    module = plan.peek(holder.value if holder else plan.module)
    for width in _likely_widths(plan) if plan.assumed else [plan.fixed("{}[-1]", x.shape)]:
        call = gates.Call(holder is not None, on_gpu, x.ndim, width, x.dtype)
        if not isinstance((verdict := _gates.get(module, function, call, gates.probe)).found, str):
            break
    for value in children.guarded(plan, holder, verdict).values():
        if isinstance(plan.peek(value), nn.Module):  # which the probe ran without its hooks
            if not (child := children.child(plan, value)) or not child.is_plain or child.is_tracked:
                plan.left("mlp", "its gate's activation has a hook, so it is called")
                return None
    if isinstance(verdict.found, str):
        # A finding that is for good is reported only beside linear layers, which experts lack.
        is_sure = bool(_ACTIVATES.search(" ".join(code.names(function))))
        plan.left("mlp", f"no kernel takes its gate: {verdict.found}", for_good=not is_sure)
        return None
    gate: gates.Gate = verdict.found
    return gate


def _likely_widths(plan: Plan) -> list[int]:
    """Before the model has run. A gate may have the size of its halves for a setting."""
    layers = (each for each in plan.peek(plan.module).children() if isinstance(each, nn.Linear))
    return [*sorted({each.out_features for each in layers})[-1:], 64]
