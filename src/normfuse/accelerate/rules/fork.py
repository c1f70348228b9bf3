"""A sum whose norm is in the next module: that norm's backward adds the residual's gradient.

    y = self.norm(x)        y, alias = forked(x)
    h = x + f(y)            h = alias + f(y)

The syntax only says which sites to ask. They know the tensor by its identity, and the model's
variables never hold the alias.
"""

import ast
import functools
from dataclasses import replace

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Operand, Pending, Plan
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import NOTES, Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.accelerate.rules import expressions
from normfuse.accelerate.rules.norm import Normed
from normfuse.runtime import forks
from normfuse.runtime.watchers import PLAIN


def _call(written: Match, plan: Plan, *arguments: Value) -> Operand:
    result: Operand = written.decide(plan, *arguments[:-1])
    if isinstance(result, Normed) and result.input.value is arguments[1]:
        return replace(result, notes=arguments[-1])
    return result


def _sum(written: Match, plan: Plan, left: Operand, right: Operand, notes: Value) -> Operand:
    def is_tensor(x: Operand) -> bool:
        return isinstance(x, Pending) or plan.holds("type({}) in {}", x, PLAIN)

    def joined(x: Operand) -> Operand:
        if isinstance(x, Pending) or not plan.holds("id({}) in {}", x, notes):
            return x
        plan.step("{}.pop(id({}), None)", notes, x)
        return plan.let("{}({}, {})", forks.alias_of, notes, x)

    if plan.holds("{}", notes, assumed=False) and is_tensor(left) and is_tensor(right):
        left, right = (joined(left), joined(right)) if plan.mode else (left, right)
    result: Operand = written.decide(plan, left, right)
    return result


@functools.lru_cache(maxsize=16)
def _pairs(body: Body) -> set[ast.AST]:
    """The calls of a variable whose value is later added to something, and those additions."""
    found, calls = set[ast.AST](), dict[str, list[ast.AST]]()  # copies of a variable share a list
    for node in body.nodes:
        match node:
            case ast.Call(args=[ast.Name(id=name), *_]) if expressions.match(node, body):
                calls.setdefault(name, []).append(node)
            case ast.BinOp(left, ast.Add(), right):
                before = [c for x in (left, right) for c in calls.get(getattr(x, "id", ""), ())]
                found.update(before, [node] * bool(before))
            case ast.Assign(value=value):
                shared = calls.setdefault(value.id, []) if isinstance(value, ast.Name) else None
                calls |= {name: [] if shared is None else shared for name in flow.rebound(node)}
    return found


def match(node: ast.expr, body: Body) -> Match | None:
    if node not in _pairs(body) or (written := expressions.match(node, body)) is None:
        return None
    notes = ast.copy_location(ast.Name(NOTES, ast.Load()), node)
    decide = functools.partial(_sum if written.sort == "sum" else _call, written)
    return written._replace(decide=decide, arguments=[*written.arguments, notes], needs="")
