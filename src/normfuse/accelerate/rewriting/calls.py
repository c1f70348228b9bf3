"""The sites that every rule shares: calls of children, and calls of the module's own methods."""

import ast
from types import MethodType
from typing import Any

from torch import Tensor

from normfuse.accelerate import roles, swap
from normfuse.accelerate.rewriting import flow, outline
from normfuse.accelerate.rewriting.engine import Body, Frame, Rule, Site


class Deferred:
    """Work that cannot fail and that nobody watches, held back for the next site to fuse."""

    _result: Tensor | None = None

    @property
    def is_computed(self) -> bool:
        return self._result is not None

    def result(self) -> Tensor:
        if self._result is None:
            self._result = self.compute()
        return self._result

    def compute(self) -> Tensor:
        raise NotImplementedError


def computed(value: Any) -> Any:
    return value.result() if isinstance(value, Deferred) else value


def is_operand(frame: Frame, value: object) -> bool:
    """Whether a value is deferred, or is an ordinary tensor that is large enough to fuse."""
    if type(value) is Tensor:
        return value.numel() >= frame.fewest and swap.served(value)
    return isinstance(value, Deferred)


def call(frame: Frame, defer: bool, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(x, *args, **kwargs)`."""
    if frame.kinds and is_operand(frame, x):
        callee = roles.callee(frame.module, function, args, kwargs)
        for kinds, _, on_call, _ in frame.rewriter.rules:
            if on_call and any(kind in frame.kinds for kind in kinds):
                if (result := on_call(frame, callee, x)) is not None:
                    return result if defer else computed(result)
        x = computed(x)
    return function(x, *args, **kwargs)


def _rewritten(frame: Frame, method: Any, defer: bool) -> Any:
    """The rewritten form of whatever the attribute holds now, if that is still a method."""
    if frame.kinds and type(method) is MethodType and method.__self__ is frame.module:
        owner = swap.original_class(frame.module)
        if rewritten := frame.rewriter.function(owner, method.__func__, defer):
            return MethodType(rewritten, frame.module)
    return method


def _call_method(frame: Frame, defer: bool, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(frame, method, defer)(*args, **kwargs)


def _pass_method(frame: Frame, defer: bool, method: Any) -> Any:
    return _rewritten(frame, method, False)


def may_be_child(function: ast.expr, body: Body) -> bool:
    """`self.child`, `self.children[i]` or a variable, but no method of another variable."""
    name = flow.root(function)
    local = name in body.locals and not isinstance(function, ast.Attribute)
    return (name == body.self or local) and flow.is_pure(function)


def _match(node: ast.expr, body: Body) -> Site | None:
    if not isinstance(node, ast.Call):
        parent = body.parents.get(node)
        # A method that is handed to `checkpoint`, or to transformers' chunking.
        if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
            return Site(_pass_method, [node]) if outline.method_of(body, node) else None
        return None
    function, arguments = node.func, [node.func, *node.args]
    if outline.method_of(body, function):
        return Site(_call_method, arguments, node.keywords)
    if not node.args or isinstance(node.args[0], ast.Starred):
        return None
    known = getattr(function, "attr", getattr(function, "id", None)) in roles.FUNCTION_NAMES
    unary = len(node.args) == 1 and not node.keywords
    if (known and flow.is_pure(function)) or (unary and may_be_child(function, body)):
        return Site(call, arguments, node.keywords, node.args[:1], [function])
    return None


RULE = Rule((), _match)
