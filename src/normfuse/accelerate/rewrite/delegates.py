"""Functions that do a part of a module's forward, which run rewritten too.

They are its own methods, and whatever it hands itself to: an attention processor in diffusers, or
an implementation of experts in transformers.
"""

import ast
from types import MethodType
from typing import Any

from normfuse.accelerate import swap
from normfuse.accelerate.rewrite import calls, outline
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site


def _rewritten(frame: Frame, method: Any, defers: bool) -> Any:
    """The rewritten form of whatever the attribute holds now, if that is still a method."""
    if frame.kinds and type(method) is MethodType and method.__self__ is frame.module:
        owner = swap.original_class(frame.module)
        if rewritten := frame.rewriter.function(owner, method.__func__, defers):
            return MethodType(rewritten, frame.module)
    return method


def _call_method(frame: Frame, defer: int, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return calls.handed(frame, defer, _rewritten(frame, method, defer > 0)(*args, **kwargs))


def _pass_method(frame: Frame, defer: int, method: Any) -> Any:
    return _rewritten(frame, method, False)


def _call_delegate(frame: Frame, defer: int, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if frame.kinds and (found := outline.code_of(callee)):
        function, bound = found
        owner = swap.original_class(frame.module)
        if rewritten := frame.rewriter.function(owner, function, place=len(bound)):
            return rewritten(*bound, *args, **kwargs)
    return callee(*args, **kwargs)


def _is_helper(node: ast.expr, body: Body) -> bool:
    """Whether it names a function of the same file."""
    scope = body.function.__globals__
    found = scope.get(node.id) if isinstance(node, ast.Name) else None
    return getattr(found, "__globals__", None) is scope


def _match_delegate(node: ast.expr, body: Body) -> Site | None:
    match node:
        case ast.Call(function, [ast.Name(id=first), _, *_], keywords) if first == body.self:
            if calls.may_be_child(function, body) or _is_helper(function, body):
                return Site(_call_delegate, [function, *node.args], keywords, callees=[function])
    return None


def _match(node: ast.expr, body: Body) -> Site | None:
    if isinstance(node, ast.Call):
        if outline.method_of(body, node.func):
            return Site(_call_method, [node.func, *node.args], node.keywords)
        return _match_delegate(node, body)
    parent = body.parents.get(node)
    # A method that is handed to `checkpoint`, or to transformers' chunking.
    if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
        return Site(_pass_method, [node]) if outline.method_of(body, node) else None
    return None


RULE, WRAPPER_RULE = Rule((), _match), Rule((), _match_delegate)
