"""The sites that rules share: `child(x)`, `a * b` and `a + b`.

A rule gives an expression, or a `Pending` for the next site, or None to pass.
"""

import ast
import functools
from collections.abc import Callable, Sequence

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Operand, Plan
from normfuse.accelerate.recognize import activations, callees, norm_calls
from normfuse.accelerate.recognize.callees import Callee
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Effect, Match

Binary = Callable[[Plan, Operand, Operand], Operand | None]

TO_A_LOSS = frozenset(["logits", "loss"])
EVERY = ("call", "sum", "product")

ON_CALL: list[Callable[[Plan, Callee, Operand], Operand | None]] = []
ON_PRODUCT: list[Binary] = []
ON_SUM: list[Binary] = []


def call(keywords: Sequence[str], plan: Plan, function: Value, x: Operand, *rest: Value) -> Operand:
    callee = norm_calls.callee(plan, function, rest, keywords)
    found = next(filter(None, (rule(plan, callee, x) for rule in ON_CALL)), None)
    return found or callee.called(plan, plan.value(x))


def _binary(
    rules: list[Binary], template: str, plan: Plan, left: Operand, right: Operand
) -> Operand:
    found = next(filter(None, (rule(plan, left, right) for rule in rules)), None)
    return found or plan.expression(template, plan.value(left), plan.value(right))


_product = functools.partial(_binary, ON_PRODUCT, "({} * {})")
_mul = functools.partial(_binary, ON_PRODUCT, "{}.mul({})")
_sum = functools.partial(_binary, ON_SUM, "({} + {})")


def may_be_child(function: ast.expr, body: Body) -> bool:
    """`self.child`, `self.children[i]` or a variable, but no method of another variable."""
    name = flow.root(function)
    local = name in body.locals and not isinstance(function, ast.Attribute)
    return (name == body.self or local) and flow.is_pure(function)


def is_known(function: ast.expr) -> bool:
    """Whether it has the name of a function that a kernel may compute."""
    name = getattr(function, "attr", getattr(function, "id", None))
    is_named = name in (*callees.FUNCTION_NAMES, *norm_calls.NAMES) or activations.NAME.search(
        name or ""
    )
    return bool(is_named) and flow.is_pure(function)


def written_out(node: ast.Call) -> tuple[list[ast.expr], list[str]] | None:
    """The arguments, and the keywords of the last of them. None if any are unpacked."""
    keywords = [keyword.arg for keyword in node.keywords if keyword.arg]
    if len(keywords) < len(node.keywords) or any(isinstance(a, ast.Starred) for a in node.args):
        return None
    return [*node.args, *(keyword.value for keyword in node.keywords)], keywords


def match(node: ast.expr, body: Body) -> Match | None:
    match node:
        case ast.BinOp(left, ast.Mult(), right) if flow.may_be_tensors(left, right):
            return Match(
                "product", _product, [left, right], [left, right], shares=TO_A_LOSS, needs="any"
            )
        case ast.Call(ast.Attribute(x, "mul"), [y], []) if flow.root(x) != body.self:
            if written_out(node) and flow.may_be_tensors(y):
                return Match("product", _mul, [x, y], [x, y], needs="any")
        case ast.BinOp(left, ast.Add(), right) if flow.may_be_tensors(left, right):
            return Match("sum", _sum, [left, right], [left, right], shares=EVERY, needs="any")
        case ast.Call(function, [first, *_]) if written := written_out(node):
            arguments, keywords = written
            if is_known(function) or (len(arguments) == 1 and may_be_child(function, body)):
                decide = functools.partial(call, keywords)
                return Match(
                    "call",
                    decide,
                    [function, *arguments],
                    [first],
                    Effect.ANNOUNCED,
                    True,
                    TO_A_LOSS,
                )
    return None
