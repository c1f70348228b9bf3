"""Functions that do a part of a module's forward run rewritten too.

They are its own methods, and whatever it hands itself to: an attention processor in diffusers, or
an implementation of experts in transformers.
"""

import ast
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Plan
from normfuse.accelerate.probe import code
from normfuse.accelerate.rewrite.engine import NOBODY, REWRITER, Body
from normfuse.accelerate.rewrite.links import Effect, Match
from normfuse.accelerate.rewrite.rehearsal import Delegated
from normfuse.accelerate.rules import expressions
from normfuse.runtime import recompute
from normfuse.runtime.private.calls import recorded


def _rewritten(plan: Plan, owner: type, function: Value, place: int, takers: frozenset[str]) -> Any:
    if type(live := plan.peek(function)) is not FunctionType or code.holds_state(live):
        plan.holds("type({0}) is {1} and not {2}({0})", function, FunctionType, code.holds_state)
        return None
    if plan.assumed:
        return Delegated(live, place, takers)
    return REWRITER.function(plan, owner, plan.fixed("{}", function), place, takers)


def of_method(owner: type, is_passed: bool, plan: Plan, method: Value) -> Any:
    """Whatever the attribute holds now, if that is still a method."""
    own = "type({0}) is {1} and {0}.__self__ is {2}"
    if not plan.holds(own, method, MethodType, plan.module, assumed=False):
        return method
    takers = NOBODY if plan.setting.waits else plan.setting.takers
    function = _rewritten(plan, owner, written := plan.let("{}.__func__", method), 0, takers)
    if not isinstance(function, FunctionType):
        return function or method
    function = _unless_traced(plan.peek(written), function) if is_passed else function
    return plan.call(MethodType, function, plan.module)


def _unless_traced(written: Callable[..., Any], rewritten: Callable[..., Any]) -> Any:
    """A method that is passed on may be given to a transform, a compiler or a checkpoint."""

    @functools.wraps(written)
    def method(*args: object, **kwargs: object) -> Any:
        if is_compiling() or recorded():
            return written(*args, **kwargs)
        if recompute.top_hooks() != recompute.local.hooks:
            return recompute.scoped(rewritten, *args, **kwargs)
        return rewritten(*args, **kwargs)

    return method


def _handover(owner: type, plan: Plan, callee: Value) -> Any:
    """A function, or a callable object that is no module."""
    kind = plan.fixed("type({})", callee, assumed=object)
    if kind is FunctionType:
        function = _rewritten(plan, owner, callee, 0, NOBODY)
        return (
            function
            if isinstance(function, Delegated)
            else plan.expression("{}", function or callee)
        )
    if (
        issubclass(kind, nn.Module)
        or type(inspect.getattr_static(kind, "__call__", None)) is not FunctionType
    ):
        return callee
    function = _rewritten(plan, owner, plan.let("{}.__call__", kind), 1, NOBODY)
    return (
        plan.call(MethodType, function, callee)
        if isinstance(function, FunctionType)
        else function or callee
    )


def is_method(node: ast.AST, body: Body) -> bool:
    """Whether it is `self.name` or `super().name`, for a function of the model's own."""
    classes = list(body.owner.__mro__)
    match node:
        case ast.Attribute(ast.Name(id=holder), name) if holder == body.self:
            pass
        case ast.Attribute(ast.Call(func=ast.Name(id="super")), name):
            names = [each.__name__ for each in classes]
            owner = body.definition.owner
            classes = classes[names.index(owner) + 1 :] if owner in names else []
        case _:
            return False
    # Bases behind the last forward are frameworks, whose long files are not worth reading.
    while classes and (classes[-1] is nn.Module or "forward" not in vars(classes[-1])):
        classes.pop()
    return isinstance(next((vars(c)[name] for c in classes if name in vars(c)), None), FunctionType)


def match_handover(node: ast.expr, body: Body) -> Match | None:
    match node:
        case ast.Call(function, [ast.Name(id=first), _, *_]) if first == body.self:
            scope = body.function.__globals__
            helper = scope.get(function.id) if isinstance(function, ast.Name) else None
            if (
                expressions.may_be_child(function, body)
                or getattr(helper, "__globals__", None) is scope
            ):
                decide = functools.partial(_handover, body.owner)
                return Match(
                    "delegate", decide, [function], (), Effect.UNKNOWN, False, is_callee=True
                )
    return None


def match(node: ast.expr, body: Body) -> Match | None:
    if isinstance(node, ast.Call):
        if not is_method(node.func, body):
            return match_handover(node, body)
        decide = functools.partial(of_method, body.owner, False)
        return Match("delegate", decide, [node.func], (), Effect.UNKNOWN, is_callee=True)
    parent = body.parents.get(node)
    # A method that is handed to `checkpoint`, or to transformers' chunking.
    if isinstance(parent, ast.Call) and parent.args[:1] == [node] and is_method(node, body):
        return Match(
            "delegate", functools.partial(of_method, body.owner, True), [node], gives=False
        )
    return None
