"""An activation joins the linear layer before it, and waits for a dropout or for a gate's product.

h = self.act(self.fc1(x))       h = Branch(x, fc1, "gelu")
y = self.fc2(self.drop(h))      h = activation(x @ w1, b1, "gelu", p); y = consume(fc2, h)
"""

import re
from dataclasses import replace

from normfuse.accelerate.plan.planning import Operand, Plan
from normfuse.accelerate.recognize.callees import GATES, Callee
from normfuse.accelerate.rules import branch
from normfuse.accelerate.rules.branch import Branch

_ACTIVATION = re.compile("(?i)[erig]lu|swish|mish|activation")


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if (
        callee.role == "other"
        and callee.child
        and _ACTIVATION.search(name := callee.child.kind.__name__)
    ):
        plan.left("mlp", f"it has {name}, with no gate that a kernel takes", for_good=True)
    if not callee.plays("relu", *GATES):
        return None
    if not (plan.wants("mlp") or (callee.role == "sigmoid" and plan.wants("adaptive_norm"))):
        return None
    if isinstance(x, Branch) and x.linear and not x.written:
        return (x.past_linear(plan) if plan.setting.waits else x).then(callee)
    if (found := branch.of(plan, x)) is None or not callee.in_place:
        return found and found.then(callee)
    if callee.role != "relu" or not found.is_contiguous(plan):
        return None
    # Others may hold its input, so it runs now. A dropout after it saves nothing more than it does.
    result = plan.once(callee.called(plan, found.input.value))
    return Branch(found.facts, replace(found.input, value=result, is_fresh=True), is_saved=True)
