"""Which child will be called next on a result that the model also goes on using.

A site may then compute that child's result early, from its own operands. Two things make that safe.
Nothing has an effect between the site and the call. And the result is otherwise only used in
arithmetic, so nobody can change it, hook it or ask for its gradient, which lacks the child's share.
"""

import ast
import copy
from collections.abc import Callable, Sequence
from typing import Any

from normfuse.accelerate.rewrite import flow, outline
from normfuse.accelerate.rewrite.engine import Body

_NDIM = "_normfuse_ndim"
_METADATA = {"shape", "size", "dtype", "device", "ndim", "dim"}
_QUERIES = {"hasattr", "isinstance", "len"}
_MOST_BRANCHES = 12


def next_callee(node: ast.expr, body: Body) -> tuple[ast.expr, list[ast.expr]]:
    """For `name = node`: an expression for `predicted`, and the same in the model's words."""
    statement, search = body.parents[node], _Search(body)
    if (name := flow.assigned(statement)) and isinstance(statement, ast.stmt):
        found, written = search.run(statement, body.flow.following[statement], {name}, set(), 0)
        if search.succeeded:
            function: Any = ast.parse(f"lambda {_NDIM}: 0", mode="eval").body
            return ast.Lambda(ast.copy_location(function, node).args, found), [written]
    return ast.Constant(None), []


def predicted(function: Callable[[int], Any] | None, ndim: int) -> tuple[Any, bool]:
    """The callee, and whether it has the last use of the result.

    There is none if a condition on the way to it cannot be read without running code.
    """
    try:
        return (function and function(ndim)) or (None, True)
    except (AttributeError, NameError, TypeError):
        return None, True


def _setting(value: object) -> object:
    """A value whose comparisons run no code of the model's."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError


class _Unreadable(Exception):
    """A condition that cannot be evaluated early."""


class _Search:
    def __init__(self, body: Body) -> None:
        self.body, self.succeeded = body, False
        # Conditions on the module's settings, under which the result is used in another way.
        self.unless: list[ast.expr] = []

    def run(
        self,
        start: ast.stmt,
        statements: Sequence[ast.stmt],
        aliases: set[str],
        changed: set[str],
        depth: int,
    ) -> tuple[ast.expr, ast.expr]:
        """`aliases` hold the result, and `changed` have been assigned since it was computed."""
        for index, statement in enumerate(statements):
            rest = statements[index + 1 :]
            if aliases & self.body.flow.shared[start]:
                break
            if _only_raises(statement):
                continue
            if isinstance(statement, ast.If) and depth < _MOST_BRANCHES:
                try:
                    test = self._early(statement.test, aliases, changed)
                except _Unreadable:
                    break
                then, otherwise = (
                    self.run(start, [*block, *rest], aliases, changed, depth + 1)
                    for block in (statement.body, statement.orelse)
                )
                written = ast.IfExp(statement.test, then[1], otherwise[1])
                return ast.IfExp(test, then[0], otherwise[0]), written
            name = flow.assigned(statement)
            if name and flow.is_pure(statement):
                if (after := self._after([statement], aliases, None)) is None:
                    break
                aliases, changed = after, changed | {name}
                continue
            match flow.leading(statement):
                case [*_, ast.Call(function, [ast.Name(id=name) as use], [])] if name in aliases:
                    self.unless = []
                    after = self._after(statements[index:], aliases, use)
                    end = (self.body.flow.following[start] or [start])[-1]
                    seen = self.body.flow.live_after[end] | self.body.flow.shared[start]
                    if after is not None and not after & seen and self._is_child(function):
                        self.succeeded = True
                        last = aliases == {name} and self.body.flow.is_last_use(name, statement)
                        callee: ast.expr = ast.Tuple(
                            [self._peeked(function), ast.Constant(last)], ast.Load()
                        )
                        for condition in self.unless:
                            callee = ast.IfExp(condition, ast.Constant(None), callee)
                        return callee, function
            break
        return ast.Constant(None), ast.Constant(None)

    def _after(
        self, statements: Sequence[ast.stmt], aliases: set[str], allowed: ast.Name | None
    ) -> set[str] | None:
        """The aliases after the statements. None if one is used other than in arithmetic."""
        for statement in statements:
            if not aliases:
                break
            if aliases & self.body.flow.shared[statement]:
                return None
            if isinstance(statement, ast.If):
                then = self._after(statement.body, aliases, allowed)
                otherwise = self._after(statement.orelse, aliases, allowed)
                if then is None and (condition := self._on_settings(statement.test)):
                    self.unless.append(condition)
                    then = set()
                if then is None or otherwise is None or self._leaks(statement.test, aliases, None):
                    return None
                aliases = then | otherwise
            elif (name := flow.assigned(statement)) and _is_one_of(statement, aliases):
                aliases = aliases | {name}
            elif self._leaks(statement, aliases, allowed):
                return None
            elif isinstance(statement, (ast.Return, ast.Raise)):
                return set()
            elif name:
                aliases = aliases - {name}
        return aliases

    def _on_settings(self, test: ast.expr) -> Any:
        """The early form of a condition on attributes alone, if the function assigns none."""
        nodes = ast.walk(self.body.tree)
        if any(isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load) for n in nodes):
            return None
        try:
            return self._early(test, set(), self.body.locals)
        except _Unreadable:
            return None

    def _leaks(self, node: ast.AST, aliases: set[str], allowed: ast.Name | None) -> bool:
        for each in ast.walk(node):
            if isinstance(each, (ast.Break, ast.Continue)):
                return True
            if isinstance(each, ast.Name) and each.id in aliases and each is not allowed:
                parent = self.body.parents.get(each)
                if isinstance(parent, ast.AugAssign):
                    if each is parent.target:
                        return True
                elif isinstance(each.ctx, ast.Load) and not isinstance(parent, ast.BinOp):
                    if getattr(parent, "attr", None) not in _METADATA:
                        return True
        return False

    def _is_child(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id == self.body.self

    def _peeked(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Attribute):
            return copy.copy(node)
        arguments = [self._peeked(node.value), ast.Constant(node.attr)]
        return ast.Call(self.body.constant(outline.peek), arguments, [])

    def _early(
        self, node: ast.expr, aliases: set[str], changed: set[str], test: bool = True
    ) -> Any:
        """The condition in a form that has no effects. `test` is false for an operand of `is`."""
        match node:
            case ast.Constant():
                return copy.copy(node)
            case ast.List(items) | ast.Tuple(items):
                return ast.Tuple([self._early(i, aliases, changed) for i in items], ast.Load())
            case ast.UnaryOp(ast.Not(), operand):
                return ast.UnaryOp(ast.Not(), self._early(operand, aliases, changed))
            case ast.BoolOp(operator, values):
                return ast.BoolOp(operator, [self._early(v, aliases, changed) for v in values])
            case ast.Compare(left, [operator], [right]):
                test = not isinstance(operator, (ast.Is, ast.IsNot))
                left, right = (self._early(n, aliases, changed, test) for n in (left, right))
                return ast.Compare(left, [operator], [right])
            case ast.Attribute(ast.Name(id=name), "ndim") if name in aliases:
                return ast.Name(_NDIM, ast.Load())
            case ast.Name(id=name) if name not in aliases | changed:
                value = self._peeked(node)
            case ast.Attribute() if self._is_child(node):
                value = self._peeked(node)
            case _:
                raise _Unreadable
        return ast.Call(self.body.constant(_setting), [value], []) if test else value


def _is_one_of(statement: Any, names: set[str]) -> bool:
    return isinstance(statement.value, ast.Name) and statement.value.id in names


def _only_raises(statement: ast.stmt) -> bool:
    """A check of the arguments, which either has no effect or ends the forward."""
    match statement:
        case ast.If(test, [ast.Raise()], []):
            functions = [node.func for node in ast.walk(test) if isinstance(node, ast.Call)]
            pure = not any(isinstance(node, ast.NamedExpr) for node in ast.walk(test))
            return pure and all(getattr(each, "id", None) in _QUERIES for each in functions)
    return False
