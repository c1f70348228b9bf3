"""A reshape between an addition and its norm moves on to the operands, so the sum can still wait.

h = (a + b).reshape(n, -1, c)       h = Sum(a.reshape(n, -1, c), b.reshape(n, -1, c))
"""

import ast
import functools

import torch
from torch import Tensor

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Facts, Operand, Plan
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.accelerate.rules import expressions
from normfuse.accelerate.rules.branch import Branch
from normfuse.accelerate.rules.sums import Sum

_METHODS = ("view", "reshape", "flatten", "contiguous")


def _reshape(method: str, plan: Plan, x: Operand, *arguments: Value) -> Operand:
    def written(tensor: Value) -> Value:
        return plan.call(plan.expression(f"{{}}.{method}", tensor), *arguments)

    if not isinstance(x, Sum) or x.holder or not plan.goes_to(*Sum.TAKERS):
        return written(plan.value(x))
    if plan.assumed:
        return x
    ndim, first = _rank(plan, method, x.facts.ndim, arguments), x.first
    if not (ndim and plan.alike(x.residual, x.facts)):
        return written(plan.value(x))
    # The first operand must have the sum's own strides, which decide what a reshape gives.
    packed = "{0}.is_contiguous() or {1}({0})", first.value, _has_no_gaps
    is_new = x.branch_first and x.branch.linear
    if not (is_new or (x.follows_first(plan) and plan.holds(*packed))):
        return written(plan.value(x))
    branch = plan.once((x.scaled or x.branch).compute(plan))
    a, b = (branch, x.residual.value)[:: 1 if x.branch_first else -1]
    shape = plan.once(plan.expression("{}.shape", a := plan.once(written(a))))
    b = plan.once(plan.expression("{}.reshape({})", b, shape))
    a, b = (a, b)[:: 1 if x.branch_first else -1]
    input = Dense(shape, (x.scaled or x.branch).facts.dtype, ndim, x.facts.device, a)
    residual = Dense(shape, x.residual.dtype, ndim, x.facts.device, b)
    facts = Facts(shape, x.facts.dtype, ndim, x.facts.device)
    return Sum(facts, Branch(input, input), None, residual, x.branch_first)


def _rank(plan: Plan, method: str, ndim: int, arguments: tuple[Value, ...]) -> int:
    """Of the result. 0 for arguments of another sort, such as a dtype."""
    kinds = [plan.fixed("type({})", each) for each in arguments]
    if method in ("view", "reshape") and kinds in ([tuple], [list], [torch.Size]):
        return int(plan.fixed("len({})", arguments[0]))
    if any(kind is not int for kind in kinds):
        return 0
    if method != "flatten":
        return ndim if method == "contiguous" else len(kinds)
    dims = [plan.fixed("{}", each) for each in arguments]
    start, end, *_ = (dim % ndim for dim in (*dims, *(0, -1)[len(dims) :]))
    return ndim - (end - start)


def _has_no_gaps(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride != reach:
            return False
        reach *= size
    return True


def _is_a_sum(node: ast.expr, body: Body) -> bool:
    """Whether it is an addition, or a variable that was last given one, reshaped or not."""
    if isinstance(node, ast.Name):
        earlier = body.nodes[: body.nodes.index(node)]
        given = [
            n.value for n in earlier if isinstance(n, ast.Assign) and node.id in flow.rebound(n)
        ]
        node = given[-1] if given else node
    return node in body.matches and body.matches[node].sort in ("sum", "reshape")


def match(node: ast.expr, body: Body) -> Match | None:
    match node:
        case ast.Call(ast.Attribute(x, method), arguments, []) if method in _METHODS:
            if expressions.written_out(node) and _is_a_sum(x, body):
                decide = functools.partial(_reshape, method)
                return Match(
                    "reshape", decide, [x, *arguments], [x], shares=expressions.EVERY, needs="both"
                )
    return None
