"""The sites that every rule shares: calls of children, and products."""

import ast
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from normfuse.accelerate import swap
from normfuse.accelerate.plan import overwritten
from normfuse.accelerate.recognize import norms, roles
from normfuse.accelerate.rewrite import flow, links
from normfuse.accelerate.rewrite.deferred import Deferred, computed, taken
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewrite.links import Effect
from normfuse.runtime.private.modules import is_hooked


def is_operand(frame: Frame, value: object) -> bool:
    """Whether a value is deferred, or is an ordinary tensor that is large enough to fuse."""
    if type(value) is Tensor:
        return value.numel() >= frame.fewest and swap.served(value)
    return isinstance(value, Deferred)


def handed(frame: Frame, defer: int, result: Any) -> Any:
    """What a site returns for its result."""
    if not isinstance(result, Deferred):
        return result
    if not defer or result.is_computed:
        return result.result()
    result.is_taken = False
    if defer > links.STRAIGHT:
        frame.waiting.append(weakref.ref(result))
    return result


def announce(frame: Frame, callee: roles.Callee | None, x: object = None) -> None:
    """Before any of the model's code runs: compute each waiting result that it might disturb."""
    live = (reference() for reference in frame.waiting)
    waiting = [each for each in live if each and not (each.is_taken or each.is_computed)]
    frame.waiting = list(map(weakref.ref, waiting))
    if waiting and callee and callee.in_place and isinstance(x, Tensor) and swap.served(x):
        overwritten.mark(x)
    for each in waiting:
        tensors = each.settle() if callee and not callee.in_place else None
        if callee is None or tensors is None:
            each.result()
        elif callee.role == "other":
            each.watch(tensors) if _spares(callee.function, x, tensors) else each.result()


def _spares(child: object, x: object, tensors: Sequence[Tensor]) -> bool:
    """Whether a child is a linear layer or a norm, of any class, that is given none of these."""
    if not isinstance(child, nn.Module) or not isinstance(x, Tensor) or not swap.served(x):
        return False
    if not ("in_features" in vars(child) or norms.is_known(child)):
        return False
    if any(each.untyped_storage() is x.untyped_storage() for each in tensors):
        return False
    # Nothing would tell that a hook had changed such a tensor.
    return not (any(map(Tensor.is_inference, tensors)) and any(map(is_hooked, child.modules())))


def call(frame: Frame, defer: int, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(x, *args, **kwargs)`."""
    if frame.kinds and is_operand(frame, x := taken(x)):
        callee = roles.callee(frame.module, function, args, kwargs)
        for rule in frame.rewriter.rules:
            if rule.on_call and any(kind in frame.kinds for kind in rule.kinds):
                if (result := rule.on_call(frame, callee, x)) is not None:
                    return handed(frame, defer, result)
        x = computed(x)
    if frame.waiting:
        announce(frame, roles.callee(frame.module, function, args, kwargs), x)
    return function(x, *args, **kwargs)


def multiply(frame: Frame, defer: int, left: Any, right: Any) -> Any:
    """`left * right`."""
    left, right = taken(left), taken(right)
    if frame.kinds and (is_operand(frame, left) or is_operand(frame, right)):
        for rule in frame.rewriter.rules:
            if rule.on_product and any(kind in frame.kinds for kind in rule.kinds):
                if (result := rule.on_product(frame, left, right)) is not None:
                    return handed(frame, defer, result)
    return computed(left) * computed(right)


def may_be_child(function: ast.expr, body: Body) -> bool:
    """`self.child`, `self.children[i]` or a variable, but no method of another variable."""
    name = flow.root(function)
    local = name in body.locals and not isinstance(function, ast.Attribute)
    return (name == body.self or local) and flow.is_pure(function)


def _match(node: ast.expr, body: Body) -> Site | None:
    match node:
        case ast.BinOp(left, ast.Mult(), right) if flow.may_be_tensors(left, right):
            return Site(multiply, [left, right], operands=[left, right])
        case ast.Call(function, [first, *rest], keywords) if not isinstance(first, ast.Starred):
            known = getattr(function, "attr", getattr(function, "id", None)) in roles.FUNCTION_NAMES
            unary = not rest and not keywords
            if (known and flow.is_pure(function)) or (unary and may_be_child(function, body)):
                arguments = [function, first, *rest]
                return Site(call, arguments, keywords, [first], [function], Effect.ANNOUNCED)
    return None


RULE = Rule((), _match)
