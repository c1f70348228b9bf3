"""What a module's sites would meet if it were called now. Nothing runs.

This decides which modules are swapped and what the report says. No result depends on it: each site
looks again at every call.
"""

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body, Rewriter
from normfuse.runtime.private.modules import registered

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Step(NamedTuple):
    function: Callable[..., Any]  # the site's
    callees: Sequence[Any]  # several for a site in a loop over children
    takers: Sequence["Step"] = ()  # the sites that may be given its result undone
    after_child: bool = False  # whether an operand may be a child's result
    node: ast.AST | None = None  # a Sequential has none, and calls its callees in a row

    @property
    def consumers(self) -> list[Any]:
        return [callee for taker in self.takers for callee in taker.callees]

    def handovers(self) -> list[tuple[Any, Any]]:
        """Each callee, with one that may be given its result."""
        pairs = itertools.product(self.callees, self.consumers)
        return [*pairs, *itertools.pairwise(self.callees if self.node is None else ())]

    def goes_to(self, *functions: object) -> bool:
        return any(taker.function in functions for taker in self.takers)


class Outline(NamedTuple):
    module: nn.Module
    steps: Sequence[Step]  # in written order, with those of its methods in their places
    previous: nn.Module | None  # the sibling before it
    of: Callable[[nn.Module], Sequence[Step]]  # gives another module's steps


def peek(holder: object, name: str) -> Any:
    """An attribute, without running a property. Raises AttributeError if it would take one."""
    if isinstance(holder, nn.Module) and name in (children := registered(holder)):
        return children[name]
    state = getattr(holder, "__dict__", {})
    if name in state:
        return state[name]
    value = inspect.getattr_static(holder, name)
    if hasattr(type(value), "__get__") or isinstance(holder, ModuleType):
        raise AttributeError(name)
    return value


def method_of(body: Body, node: ast.AST) -> FunctionType | None:
    """The function behind `self.name` or `super().name`, if it is the model's own code."""
    classes = list(body.owner.__mro__)
    match node:
        case ast.Attribute(ast.Name(id=holder), name) if holder == body.self:
            pass
        case ast.Attribute(ast.Call(func=ast.Name(id="super")), name):
            names = [each.__name__ for each in classes]
            owner = body.definition.owner
            classes = classes[names.index(owner) + 1 :] if owner in names else []
        case _:
            return None
    # Bases behind the last forward are frameworks, whose long files are not worth reading.
    while classes and (classes[-1] is nn.Module or "forward" not in vars(classes[-1])):
        classes.pop()
    found = next((vars(each)[name] for each in classes if name in vars(each)), None)
    return found if isinstance(found, FunctionType) else None


def code_of(callee: object) -> tuple[FunctionType, tuple[object, ...]] | None:
    """For a function or a callable object that is no module: what runs, and any `self` for it."""
    if type(callee) is FunctionType:
        return callee, ()
    function = inspect.getattr_static(type(callee), "__call__", None)
    if type(function) is FunctionType and not isinstance(callee, nn.Module):
        return function, (callee,)
    return None


def steps(
    rewriter: Rewriter,
    module: nn.Module,
    body: Body,
    callers: Sequence[Body] = (),
    outside: Sequence[Step] = (),
) -> Iterator[Step]:
    """`outside` are the takers of the function's own result."""
    results = {
        name
        for node in body.nodes
        if isinstance(node, ast.Assign) and _calls_child(node.value, body)
        for name in flow.writes(*node.targets)
    }

    def reached(node: ast.AST) -> bool:
        """False in a branch that the module's settings rule out."""
        if (parent := body.parents.get(node)) is None:
            return True
        if isinstance(parent, ast.If) and node is not parent.test:
            if _truth(parent.test, module, body) is (node in parent.orelse):
                return False
        return reached(parent)

    @functools.cache
    def step(node: ast.AST) -> Step:
        site = body.sites[node]
        callees = [value for each in site.callees for value in _values(each, module, body)]
        returned = isinstance(body.parents.get(node), ast.Return)
        takers = outside if returned else [step(n) for n in body.links.takers[node] if reached(n)]
        after_child = any(_calls_child(x, body) or _variables(x) & results for x in site.operands)
        return Step(site.function, callees, takers, after_child, node)

    for node in filter(reached, body.sites):
        if (code := _delegate(node, step(node), body)) is None:
            yield step(node)
        elif not isinstance(inner := rewriter.body(body.owner, *code), str):
            if inner not in (body, *callers):
                yield from steps(rewriter, module, inner, (body, *callers), step(node).takers)


def _delegate(node: ast.AST, step: Step, body: Body) -> tuple[FunctionType, int] | None:
    """The function that a site runs rewritten, and the module's place among its parameters."""
    if method := method_of(body, getattr(node, "func", node)):
        return method, 0
    match node:
        case ast.Call(args=[ast.Name(id=first), *_]) if first == body.self and step.callees:
            if found := code_of(step.callees[0]):
                return found[0], len(found[1])
    return None


def _variables(node: ast.AST) -> set[str]:
    """Those of an arithmetic expression whose whole values take part in it."""
    if isinstance(node, ast.BinOp):
        return _variables(node.left) | _variables(node.right)
    return {node.id} if isinstance(node, ast.Name) else set()


def _calls_child(node: ast.AST, body: Body) -> bool:
    return any(isinstance(n, ast.Call) and flow.root(n.func) == body.self for n in ast.walk(node))


def _values(node: ast.AST, module: nn.Module, body: Body) -> list[Any]:
    """All that an expression may stand for."""
    match node:
        case ast.Name(id=name) if name == body.self:
            return [module]
        case ast.Name(id=name) if name in body.locals:
            return list(_bound(name, module, body))
        case ast.Name(id=name):
            return [body.function.__globals__.get(name)]
        case ast.Attribute(holder, name):
            found = []
            for each in _values(holder, module, body):
                try:
                    found.append(peek(each, name))
                except AttributeError:
                    continue
            return found
        case ast.Subscript(holder):
            return [item for each in _values(holder, module, body) for item in _items(each)]
        case ast.IfExp(test, then, otherwise):
            branches = {True: [then], False: [otherwise], None: [then, otherwise]}
            taken = branches[_truth(test, module, body)]
            return [value for each in taken for value in _values(each, module, body)]
        case ast.Constant(value):
            return [value]
    return []


def _truth(test: ast.expr, module: nn.Module, body: Body) -> bool | None:
    """A simple condition on the module's settings. None for any other."""
    if isinstance(test, ast.UnaryOp):
        inner = _truth(test.operand, module, body)
        return None if inner is None else not inner
    match test:
        case ast.Compare(left, [ast.In()], [ast.List(items) | ast.Tuple(items)]):
            each = [_truth(ast.Compare(left, [ast.Eq()], [item]), module, body) for item in items]
            return None if None in each else any(each)
    operands = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
    known = [x for x in operands if isinstance(x, ast.Constant) or flow.root(x) == body.self]
    values = [value for each in known for value in _values(each, module, body)]
    if len(values) != len(operands) or getattr(test, "attr", None) == "training":
        return None
    if not isinstance(test, ast.Compare):
        return values[0] if isinstance(values[0], bool) else None
    if not isinstance(test.ops[0], (ast.Is, ast.IsNot, ast.Eq, ast.NotEq)):
        return None
    same = values[0] is values[1] or (type(values[0]) in (str, int) and values[0] == values[1])
    return same == isinstance(test.ops[0], (ast.Is, ast.Eq))


def _bound(name: str, module: nn.Module, body: Body) -> Iterator[Any]:
    """The children that a loop or an assignment may put in a variable."""
    for node in body.nodes:
        if isinstance(node, ast.For) and name in flow.writes(node.target):
            for each in ast.walk(node.iter):
                if isinstance(each, ast.Attribute) and flow.root(each) == body.self:
                    yield from (i for value in _values(each, module, body) for i in _items(value))
        elif isinstance(node, ast.Assign) and flow.assigned(node) == name:
            if flow.root(node.value) == body.self:
                yield from _values(node.value, module, body)


def _items(container: object) -> Iterator[Any]:
    for child in container.children() if isinstance(container, _CONTAINERS) else ():
        yield from _items(child) if isinstance(child, nn.ModuleList) else [child]
