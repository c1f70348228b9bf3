"""`y = self.norm(h)`, and later `h += branch`: the fused norm must save a copy of `h`."""

import ast
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from normfuse.accelerate.plan import overwritten
from normfuse.accelerate.recognize import norms, roles
from normfuse.accelerate.rewrite import calls, flow
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewrite.outline import Outline
from normfuse.accelerate.swap import Finding, served

KIND = "in_place"  # it protects the other kinds, and is not reported
# Methods whose result may share its tensor's memory.
_VIEWS = frozenset(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute movedim "
    "narrow select chunk split unbind expand detach contiguous to type_as float t".split()
)
_Values = dict[str, frozenset[object]]  # by variable: tokens for the tensors that it may hold


def _mark(frame: Frame, defer: int, value: Any) -> Any:
    if frame.kinds and torch.is_grad_enabled() and served(value):
        overwritten.mark(value)
    return value


def _base(node: ast.expr) -> str | None:
    """The variable of which an expression may be a view."""
    match node:
        case ast.Call(func=ast.Attribute(holder, name)) if name in _VIEWS:
            return _base(holder)
        case ast.Attribute(holder) | ast.Subscript(holder):
            return _base(holder)
    return node.id if isinstance(node, ast.Name) else None


def _changed(node: ast.AST) -> list[ast.expr]:
    """The expressions that a node changes in place."""
    match node:
        case ast.AugAssign(target) | (ast.Subscript(ctx=ast.Store()) as target):
            return [target]
        case ast.Call(function, arguments, keywords):
            named = {keyword.arg: keyword.value for keyword in keywords}
            found = [named["out"]] if "out" in named else []
            if isinstance(function, ast.Attribute) and function.attr.endswith("_"):
                found += [function.value, *arguments[: flow.root(function) in ("torch", "F")]]
            return [*found, *arguments[: "inplace" in named]]
    return []


class _Aliases:
    """Finds the arguments of calls whose memory the same function may change afterwards."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.found: set[ast.expr] = set()
        self._passed: dict[object, set[ast.expr]] = defaultdict(set)
        self._block(function.body, {})

    def _block(self, statements: Sequence[ast.stmt], values: _Values) -> _Values:
        values = dict(values)
        for statement in statements:
            if blocks := flow.blocks(statement):
                for block in blocks * (2 if isinstance(statement, flow.LOOPS) else 1):
                    for name, held in self._block(block, values).items():
                        values[name] = held | values.get(name, {name})
            else:
                self._statement(statement, values)
        return values

    def _statement(self, statement: ast.stmt, values: _Values) -> None:
        def held(node: ast.expr) -> frozenset[object]:
            name = _base(node)
            return values.get(name, frozenset([name])) if name else frozenset([object()])

        for node in flow.in_order(statement):
            if isinstance(node, ast.Call):
                for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
                    for token in held(argument):
                        self._passed[token].add(argument)
            for token in (token for target in _changed(node) for token in held(target)):
                self.found |= self._passed[token]
        if isinstance(statement, ast.Assign):
            sources = getattr(statement.value, "elts", [statement.value])
            tokens = frozenset[object]().union(*map(held, sources))
            for target in statement.targets:
                for each in getattr(target, "elts", [target]):
                    if isinstance(each, ast.Name):
                        values[each.id] = tokens


@functools.lru_cache(maxsize=1)
def _overwritten_arguments(function: ast.FunctionDef) -> set[ast.expr]:
    return _Aliases(function).found


def _match(node: ast.expr, body: Body) -> Site | None:
    if node not in _overwritten_arguments(body.tree) or _base(node) == body.self:
        return None
    call = body.parents[node]
    call = body.parents[call] if isinstance(call, ast.keyword) else call
    if isinstance(call, ast.Call) and calls.may_be_child(call.func, body):
        return Site(_mark, [node], callees=[call.func])
    return None


def _saves_its_input(module: nn.Module) -> bool:
    """Whether the module's fused form does, where stock may not."""
    gelu = roles.beneath_wrappers(module) in roles.GELUS.values()
    return gelu or isinstance(module, nn.MultiheadAttention) or norms.is_norm(module)


def _examine(outline: Outline) -> list[Finding]:
    children = [each for step in outline.steps if step.function is _mark for each in step.callees]
    inside = (m for child in children if isinstance(child, nn.Module) for m in child.modules())
    return [Finding(KIND, True)] if any(map(_saves_its_input, inside)) else []


RULE = Rule((KIND,), _match, examine=_examine)
