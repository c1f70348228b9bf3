"""Applies rules to a function, and keeps the result for as long as the function stays the same."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from normfuse.accelerate import limits, source, swap
from normfuse.accelerate.rewriting import flow
from normfuse.accelerate.source import NotRewritable
from normfuse.runtime.private.calls import recorded

_FRAME = "_normfuse_frame"
# With these a function could see the variables that rewriting adds.
_INTROSPECTION = {"locals", "vars", "dir", "eval", "exec"}
_FRAME_ACCESS = {"_getframe", "currentframe", "f_locals"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Site(NamedTuple):
    """What replaces an expression: `function(frame, defer, *arguments, **keywords)`.

    `defer` is true only if the result goes straight to another site, and nowhere else.
    """

    function: Callable[..., Any]
    arguments: Sequence[ast.expr]  # in the order in which the expression evaluated them
    keywords: Sequence[ast.keyword] = ()
    operands: Sequence[ast.expr] = ()  # the arguments that may be given a deferred result
    callees: Sequence[ast.expr] = ()  # what the site is about, for the report


class Rule(NamedTuple):
    kinds: tuple[str, ...]  # a module needs one of them for `on_call` to run
    # Takes a node and its Body, and gives a Site or None.
    match: Callable[[ast.expr, "Body"], Site | None] | None = None
    # Takes the Frame, the live callee and its operand. Gives None to leave the call alone.
    on_call: Callable[["Frame", Any, Any], Any] | None = None
    # Takes a module's Outline, and gives its findings.
    examine: Callable[[Any], list[swap.Finding]] | None = None


class Frame:
    """One run of a rewritten function."""

    __slots__ = ("ahead", "fewest", "kinds", "module", "rewriter")

    def __init__(self, rewriter: "Rewriter", module: nn.Module) -> None:
        self.rewriter, self.module = rewriter, module
        # A rewritten method may have been handed to a transform or a compiler.
        self.kinds = () if is_compiling() or recorded() else swap.kinds_of(module)
        self.fewest = limits.fewest(module)
        self.ahead: Any = None  # a result that one site has worked out for the next


class Body:
    """A function's tree, with the sites that the rules have found in it."""

    def __init__(self, owner: type, function: FunctionType, rules: Sequence[Rule]) -> None:
        self.owner, self.function = owner, function
        self.definition = source.definition(function)
        self.tree = self.definition.tree
        parameters = [*self.tree.args.posonlyargs, *self.tree.args.args]
        if not parameters or parameters[0].arg in flow.writes(self.tree):
            raise NotRewritable("its forward has no fixed name for the module")
        if function.__code__.co_flags & _SUSPENDS:
            raise NotRewritable("its forward is a generator")
        if _INTROSPECTION & flow.reads(self.tree) or _FRAME_ACCESS & {*function.__code__.co_names}:
            raise NotRewritable("its forward looks at its own variables")

        self.self = parameters[0].arg
        self.locals = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        self.flow = flow.Flow(self.tree, function.__code__.co_cellvars)
        self.constants: dict[str, object] = {}
        self.nodes = [
            node
            for statement in self.tree.body
            if not isinstance(statement, flow.SCOPES)
            for node in flow.in_order(statement)
        ]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.sites: dict[ast.AST, Site] = {}
        for node in self.nodes:
            if isinstance(node, ast.expr):
                found = (rule.match(node, self) for rule in rules if rule.match)
                if site := next(filter(None, found), None):
                    self.sites[node] = site
        self.consumers = dict(self._links())  # by each site that may defer, the one that takes it

    def constant(self, value: object) -> ast.Name:
        """An expression for an object of normfuse's."""
        self.constants[name := f"_normfuse_{len(self.constants)}"] = value
        return ast.Name(name, ast.Load())

    def _links(self) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Pairs of sites with no effect between them, of which only the second sees the result."""
        for node, site in self.sites.items():
            arguments = [*site.arguments, *site.keywords]
            for operand in site.operands:
                later = arguments[arguments.index(operand) + 1 :]
                if operand in self.sites and all(_is_harmless(each, node) for each in later):
                    yield operand, node
        for statement, following in self.flow.next_in_block.items():
            name, value = flow.assigned(statement), getattr(statement, "value", None)
            if name is None or value not in self.sites:
                continue
            uses = [n for n in ast.walk(following) if isinstance(n, ast.Name) and n.id == name]
            uses = [use for use in uses if not isinstance(use.ctx, ast.Store)]
            if len(uses) == 1 and self.flow.is_last_use(name, following):
                for node in flow.leading(following):
                    if node in self.sites and uses[0] in self.sites[node].operands:
                        yield value, node


def _is_harmless(argument: ast.AST, within: ast.AST) -> bool:
    """An argument that a rule has made up is no part of the model's expression."""
    return flow.is_pure(argument) or argument not in ast.walk(within)


class _Editor(ast.NodeTransformer):
    def __init__(self, body: Body, defers_result: bool) -> None:
        self.body, self.deferring = body, set(body.consumers)
        for node in body.nodes if defers_result else ():
            if isinstance(node, ast.Return) and node.value and node not in body.flow.guarded:
                self.deferring.add(node.value)

    def visit(self, node: ast.AST) -> Any:
        site = self.body.sites.get(node)
        if site is None:
            return self.generic_visit(node)
        frame, defer = ast.Name(_FRAME, ast.Load()), ast.Constant(node in self.deferring)
        arguments: list[Any] = [
            self.generic_visit(a) if a is node else self.visit(a) for a in site.arguments
        ]
        keywords = [self.visit(each) for each in site.keywords]
        call = ast.Call(self.body.constant(site.function), [frame, defer, *arguments], keywords)
        return ast.copy_location(call, node)


class Rewriter:
    """Rewritten functions by class, original function, and whether the result may be deferred."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        # Bounded, since a model may be given a new function for every call.
        self._body = functools.lru_cache(1024)(self._read)
        self._function = functools.lru_cache(1024)(self._write)

    def body(self, owner: type, function: object) -> Body | str:
        """The sites of the innermost function, or why there can be none."""
        return self._body(owner, function, _Version(function))

    def function(self, owner: type, function: object, defers: bool = False) -> Any:
        """The function with its decorators, rewritten. None if there is nothing to rewrite."""
        return self._function(owner, function, _Version(function), defers)

    def _read(self, owner: type, function: object, version: object) -> Body | str:
        try:
            return Body(owner, source.decorator_chain(function)[-1], self.rules)
        except NotRewritable as reason:
            return str(reason)
        except RecursionError:
            return "its forward is too deeply nested"

    def _write(self, owner: type, function: object, version: object, defers: bool) -> Any:
        body = self._read(owner, function, version)  # a tree of its own to edit
        if isinstance(body, str) or not body.sites:
            return None
        *wrappers, inner = source.decorator_chain(function)
        tree = _Editor(body, defers and not wrappers).visit(body.tree)
        module = ast.Name(body.self, ast.Load())
        frame = ast.Call(body.constant(Frame), [body.constant(self), module], [])
        tree.body.insert(0, ast.Assign([ast.Name(_FRAME, ast.Store())], frame))
        result = source.compiled(inner, body.definition, body.constants)
        for wrapper in reversed(wrappers):
            result = source.rewrapped(wrapper, result)
        return result


class _Version:
    """What can change inside a function object, as it does when a notebook reloads a file."""

    def __init__(self, function: Any) -> None:
        self._parts: list[object] = []  # held, so that their ids stay theirs
        for _ in range(32):  # `__wrapped__` may form a circle
            if type(function) is not FunctionType:
                break
            self._parts += function.__code__, function.__defaults__, function.__kwdefaults__
            function = function.__dict__.get("__wrapped__")
        self._ids = tuple(map(id, self._parts))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: Any) -> bool:
        return bool(self._ids == other._ids)
