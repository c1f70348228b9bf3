"""A tensor that the forward changes later is marked, so that a kernel saves a copy of it.

y = self.norm(h)        y = self.norm(mark(h))
h += branch             h += branch
"""

import ast
import inspect

from torch import nn

from normfuse.accelerate import marks
from normfuse.accelerate.plan import overwritten
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Plan
from normfuse.accelerate.probe import code
from normfuse.accelerate.recognize import callees, norm_calls
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.accelerate.rules import expressions, loss


def _mark(plan: Plan, x: Value, function: Value) -> Value:
    if plan.assumed and isinstance(child := plan.peek(function), nn.Module):
        if any(_may_save_its_input(plan, each) for each in child.modules()):
            plan.fused(marks.PROTECTION)
    return plan.call(overwritten.mark, x)


def _may_save_its_input(plan: Plan, module: nn.Module) -> bool:
    """Whether the module's fused form does, where stock may not."""
    role = callees.callee(plan, plan.let("{}", module), (), ()).role
    own = (
        isinstance(module, (nn.MultiheadAttention, nn.GroupNorm)) or "Norm" in type(module).__name__
    )
    is_own = own and "Batch" not in type(module).__name__
    if inspect.isfunction(forward := inspect.getattr_static(marks.true_class(module), "forward")):
        is_own = is_own or not code.names(inspect.unwrap(forward)).isdisjoint(norm_calls.NAMES)
    return is_own or role in ("norm", "dropout", "gate", *callees.GATES, *callees.SMOOTH)


def match(node: ast.expr, body: Body) -> Match | None:
    if node not in body.flow.overwritten or flow.base(node) == body.self:
        return None
    call = body.parents[node]
    call = body.parents[call] if isinstance(call, ast.keyword) else call
    if isinstance(call, ast.Call) and not isinstance(node, ast.Starred):
        is_known = expressions.is_known(call.func) or loss.is_named(call.func)
        if is_known or expressions.may_be_child(call.func, body):
            function = ast.copy_location(ast.parse(ast.unparse(call.func), mode="eval").body, node)
            return Match("mark", _mark, [node, function], gives=False)
    return None
