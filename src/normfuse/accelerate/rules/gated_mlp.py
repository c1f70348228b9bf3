"""`act(gate) * up` as one kernel, from two projections or from the halves of one.

self.down(self.act(self.gate(x)) * self.up(x))      consume(down, glu(gate(x), up(x)))
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normfuse.accelerate.plan import devices
from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Operand, Plan
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Match
from normfuse.accelerate.rules import expressions
from normfuse.accelerate.rules.branch import Branch
from normfuse.ops.glu import Glu, PackedGlu
from normfuse.runtime.private.modules import is_watched

# The attribute of a half that only a product uses: the whole tensor, and which half it is.
_HALF_OF = "_normfuse_half_of"


def on_product(plan: Plan, left: Operand, right: Operand) -> Operand | None:
    for gate, other in ((left, right), (right, left)):
        if isinstance(gate, Branch) and gate.is_gate and plan.wants("mlp"):
            if (up := plan.dense(other)) and plan.alike(gate.facts, up):
                return _gated(plan, gate, up)
    return None


def _gated(plan: Plan, gate: Branch, up: Dense) -> Value | None:
    # A sigmoid mostly gates something other than an MLP.
    kind, function = None if gate.function == "sigmoid" else "mlp", gate.function
    if not (plan.in_order(up) and (gate.linear or plan.in_order(gate.input))):
        plan.left(kind, "its gate's factors are not contiguous")
        return None
    if not gate.trains(plan) and plan.trains(up.value):
        plan.left(kind, "its gate needs no gradient, so stock saves less")
        return None
    if not plan.pays(kind, up, Work(gate.written[0].operators + 1.5, 0.3, saves=True)):
        return None
    plan.fused(kind)
    if not gate.linear and not gate.input.is_fresh and (packed := _packed(plan, gate.input, up)):
        first = plan.fixed(f"{{}}.{_HALF_OF}[1]", gate.input.value) == 0
        return plan.remade(plan.kernel(PackedGlu, (function, first), up), up, plan.saved(packed))
    kernel = plan.kernel(Glu, (function, None), up)
    return plan.remade(kernel, up, plan.saved(gate.past_linear(plan).input), up.value)


def _packed(plan: Plan, gate: Dense, up: Dense) -> Dense | None:
    """The tensor of which they are the halves. Its gradient is then written in one piece."""
    halves = gate.value, up.value
    if not all(plan.holds("{} in {}.__dict__", _HALF_OF, each, assumed=False) for each in halves):
        return None
    first, second = (plan.let(f"{{}}.{_HALF_OF}", each) for each in halves)
    if not plan.holds("{0}[0] is {1}[0] and {0}[1] != {1}[1]", first, second):
        return None
    if plan.grad and plan.holds("{0}({1}) or {0}({2})", is_watched, *halves):
        return None
    return plan.dense(plan.let("{}[0]", first))


def _halves(x: Any, /, *args: Any, **kwargs: Any) -> Any:
    parts: Sequence[Tensor] = x.chunk(*args, **kwargs)
    if devices.is_supported(x) and x.is_contiguous() and 2 * parts[0].shape[-1] == x.shape[-1]:
        for place, part in enumerate(parts):
            setattr(part, _HALF_OF, (x, place))
    return parts


def _chunk(keywords: Sequence[str], plan: Plan, x: Value, *rest: Value) -> Value:
    count = len(rest) - len(keywords)
    function = (_halves, x) if plan.wants("mlp") else (plan.expression("{}.chunk", x),)
    return plan.call(*function, *rest[:count], **dict(zip(keywords, rest[count:], strict=True)))


def _is_used_once(name: str, after: ast.stmt, body: Body) -> bool:
    """Whether the variable's only use is as a factor, or as the argument of a factor."""
    for statement in body.flow.following[after]:
        uses = [n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name]
        if uses:
            uses = [use for use in uses if isinstance(use.ctx, ast.Load)]
            if len(uses) != 1 or flow.blocks(statement):
                return False
            user = body.parents.get(uses[0])
            user = body.parents.get(user) if isinstance(user, ast.Call) else user
            return isinstance(user, ast.BinOp) and body.flow.is_last_use(name, statement)
    return False


def match(node: ast.expr, body: Body) -> Match | None:
    match node, body.parents.get(node):
        case (
            ast.Call(ast.Attribute(x, "chunk")) as call,
            ast.Assign([ast.Tuple([ast.Name(id=first), ast.Name(id=second)])]) as statement,
        ) if flow.root(x) != "torch" and first != second:
            written = expressions.written_out(call)
            if written and all(_is_used_once(name, statement, body) for name in (first, second)):
                decide = functools.partial(_chunk, written[1])
                return Match("chunk", decide, [x, *written[0]], gives=False)
    return None
