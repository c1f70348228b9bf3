"""`act(gate) * up` as one kernel, from two projections or from the halves of one.

mlp.py defers the activation, which may wait while the second projection is called. A plain linear
layer after the product saves the kernel's inputs, and computes its own input again.
"""

import ast
from typing import Any

from torch import Tensor

from normfuse.accelerate import swap
from normfuse.accelerate.plan import overwritten
from normfuse.accelerate.probe import stock
from normfuse.accelerate.recognize import roles
from normfuse.accelerate.rewrite import calls, flow
from normfuse.accelerate.rewrite.deferred import computed
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewrite.links import Effect
from normfuse.accelerate.rules.branch import GATED, Branch, activated
from normfuse.runtime import activation
from normfuse.runtime.private.modules import is_watched

_LINEAR = stock.function("linear")


def _on_product(frame: Frame, left: Any, right: Any) -> Tensor | None:
    for first, second in ((left, right), (right, left)):
        if isinstance(first, Branch) and first.is_gate:
            gate, up = first.gate(), computed(second)
            alike = swap.served(up) and (up.shape, up.device) == (gate.shape, gate.device)
            # For the gradient of `up` alone, stock saves less than the kernel would.
            lopsided = alike and up.requires_grad and not gate.requires_grad
            if alike and not lopsided and swap.in_order(gate) and swap.in_order(up):
                swap.note(frame.module, "mlp")
                activated[result := _gated(frame, gate, up, first.function)] = GATED
                return result
    return None


def _gated(frame: Frame, gate: Tensor, up: Tensor, function: str) -> Tensor:
    (packed, first, second), frame.halves = frame.halves or (gate, None, None), None
    if {id(gate), id(up)} == {id(first), id(second)} and not (is_watched(gate) or is_watched(up)):
        return activation.gate_halves(overwritten.safe_to_save(packed), function, gate is first)
    return activation.gate(overwritten.safe_to_save(gate), up, function)


def _chunk(frame: Frame, defer: int, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`x.chunk(...)`, where a product is the only use of the two parts."""
    parts = x.chunk(*args, **kwargs)
    if "mlp" in frame.kinds and swap.served(x) and x.is_contiguous() and len(parts) == 2:
        if 2 * parts[0].shape[-1] == x.shape[-1]:
            frame.halves = (x, *parts)
    return parts


def _linear(frame: Frame, defer: int, function: Any, x: Any, weight: Any) -> Any:
    """`F.linear`, as in a loop over experts."""
    if "mlp" in frame.kinds and function is _LINEAR and calls.is_operand(frame, x):
        if weight is not None and roles.are_plain(weight) and weight.ndim == 2:
            return activation.linear(x, weight, None)
    return function(x, weight)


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


def _match(node: ast.expr, body: Body) -> Site | None:
    match node, body.parents.get(node):
        case (
            ast.Call(ast.Attribute(x, "chunk"), arguments, keywords),
            ast.Assign([ast.Tuple([ast.Name(id=first), ast.Name(id=second)])]) as statement,
        ) if flow.root(x) != "torch" and all(isinstance(a, ast.Constant) for a in arguments):
            if first != second and all(_is_used_once(n, statement, body) for n in (first, second)):
                return Site(_chunk, [x, *arguments], keywords, effect=Effect.NONE)
        case ast.Call(
            ast.Attribute(attr="linear") as function, [ast.Name(), _] as arguments, []
        ), _:
            if flow.root(function) not in body.locals and flow.is_pure(function):
                return Site(_linear, [function, *arguments])
    return None


RULE = Rule(("mlp",), _match, on_product=_on_product)
