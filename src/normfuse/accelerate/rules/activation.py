"""An activation joins the linear layer before it, and waits for a dropout or for a gate's product.

h = self.act(self.fc1(x))       h = Branch(x, fc1, "gelu")
y = self.fc2(self.drop(h))      h = activation(x @ w1, b1, "gelu", p); y = consume(fc2, h)
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Operand, Plan
from normfuse.accelerate.plan.sites import is_wanted
from normfuse.accelerate.recognize import callees
from normfuse.accelerate.recognize.callees import GATES, SMOOTH, Callee
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Effect, Match
from normfuse.accelerate.rewrite.rehearsal import Delegated
from normfuse.accelerate.rules import branch, delegates, expressions
from normfuse.accelerate.rules.branch import Branch

_ACTIVATION = re.compile("(?i)[erig]lu|swish|mish|activation")


def on_call(plan: Plan, callee: Callee, x: Operand) -> Operand | None:
    if (
        callee.role == "other"
        and callee.child
        and _ACTIVATION.search(name := callee.child.kind.__name__)
    ):
        plan.left("mlp", f"it has {name}, with no gate that a kernel takes", for_good=True)
    if not callee.plays("relu", *GATES, *SMOOTH):
        return None
    if not (plan.wants("mlp") or (callee.role == "sigmoid" and plan.wants("adaptive_norm"))):
        return None
    if isinstance(x, Branch) and x.linear and not x.written:
        waits = plan.setting.waits and is_wanted(plan, x)
        return (x.past_linear(plan) if waits else x).then(callee)
    if (found := branch.of(plan, x)) is None or not callee.in_place:
        return found and found.then(callee)
    if callee.role != "relu" or not found.is_contiguous(plan):
        return None
    # Others may hold its input, so it runs now. A dropout after it saves nothing more than it does.
    result = plan.once(callee.called(plan, found.input.value))
    return Branch(found.facts, replace(found.input, value=result, is_fresh=True), is_saved=True)


def _method(rewritten: Callable[..., Any], plan: Plan, method: Value, x: Operand) -> Any:
    callee = callees.callee(plan, method, (), ())
    for rule in expressions.ON_CALL if callee.role != "other" else ():
        if found := rule(plan, callee, x):
            return found
    function = rewritten(plan, method)
    return (
        function
        if isinstance(function, Delegated)
        else Callee(function).called(plan, plan.value(x))
    )


def match(node: ast.expr, body: Body) -> Match | None:
    """A method that may be an activation or a gate. If it is neither, it runs rewritten."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(id=body.self), name) as method, [x], []):
            function = inspect.getattr_static(body.owner, name, None)
            if callees.may_activate(function) and expressions.written_out(node):
                if found := delegates.match(node, body):
                    decide = functools.partial(_method, found.decide)
                    return Match("method", decide, [method, x], [x], Effect.ANNOUNCED)
    return None
