"""Applies rules to a function, and keeps the result for as long as the function stays the same."""

import ast
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from normfuse.accelerate import swap
from normfuse.accelerate.plan import limits
from normfuse.accelerate.rewrite import flow, links, source
from normfuse.accelerate.rewrite.deferred import Deferred, resolved
from normfuse.accelerate.rewrite.links import Effect
from normfuse.accelerate.rewrite.source import NotRewritable
from normfuse.runtime.private.calls import recorded

_FRAME = "_normfuse_frame"
# With these a function could see the variables that rewriting adds.
_INTROSPECTION = {"locals", "vars", "dir", "eval", "exec"}
_FRAME_ACCESS = {"_getframe", "currentframe", "f_locals"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Site(NamedTuple):
    """What replaces an expression: `function(frame, defer, *arguments, **keywords)`.

    `defer` is how far a deferred result may travel to the next site, as links.py has it, or 0.
    """

    function: Callable[..., Any]
    arguments: Sequence[ast.expr]  # in the order in which the expression evaluated them
    keywords: Sequence[ast.keyword] = ()
    operands: Sequence[ast.expr] = ()  # the arguments that may be given a deferred result
    callees: Sequence[ast.expr] = ()  # what the site is about, for the report
    effect: Effect = Effect.UNKNOWN  # of a call; an operator is taken to have none
    shares: bool = False  # whether its deferred result can go to a site and be used again


class Rule(NamedTuple):
    kinds: tuple[str, ...]  # a module needs one of them for `on_call` to run
    # Takes a node and its Body, and gives a Site or None.
    match: Callable[[ast.expr, "Body"], Site | None] | None = None
    # Takes the Frame, the live callee and its operand. Gives None to leave the call alone.
    on_call: Callable[["Frame", Any, Any], Any] | None = None
    # Takes a module's Outline, and gives its findings.
    examine: Callable[[Any], list[swap.Finding]] | None = None
    # Takes the Frame and the two factors of a product. Gives None to leave it alone.
    on_product: Callable[["Frame", Any, Any], Any] | None = None


class Frame:
    """One run of a rewritten function."""

    __slots__ = ("ahead", "fewest", "halves", "kinds", "module", "rewriter", "waiting")

    def __init__(self, rewriter: "Rewriter", module: nn.Module) -> None:
        self.rewriter, self.module = rewriter, module
        # A rewritten method may have been handed to a transform or a compiler.
        self.kinds = () if is_compiling() or recorded() else swap.kinds_of(module)
        self.fewest = limits.fewest(module)
        self.ahead: Any = None  # a result that one site has worked out for the next
        self.halves: Any = None  # a tensor and its two halves, for which a product is the only use
        # The results that a call must be announced to. Weak, since they may hold the frame.
        self.waiting: list[weakref.ref[Deferred]] = []


class Body:
    """A function's tree, with the sites that the rules have found in it."""

    def __init__(
        self, owner: type, function: FunctionType, rules: Sequence[Rule], place: int
    ) -> None:
        """`place` is that of the module among the function's parameters."""
        self.owner, self.function = owner, function
        self.definition = source.definition(function)
        self.tree = self.definition.tree
        parameters = [*self.tree.args.posonlyargs, *self.tree.args.args][place:]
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
        self.links = links.Links(self.sites, self.flow)

    def constant(self, value: object) -> ast.Name:
        """An expression for an object of normfuse's."""
        self.constants[name := f"_normfuse_{len(self.constants)}"] = value
        return ast.Name(name, ast.Load())


class _Editor(ast.NodeTransformer):
    def __init__(self, body: Body, defers_result: bool) -> None:
        self.body, self.reach = body, dict(body.links.reach)
        for node in body.nodes if defers_result else ():
            if isinstance(node, ast.Return) and node.value and node not in body.flow.guarded:
                self.reach[node.value] = links.STRAIGHT

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt) and node is not self.body.tree:
            before, after = (
                [self._resolving(name, node) for name in sorted(table.get(node, ()))]
                for table in (self.body.links.before, self.body.links.after)
            )
            return [*before, self.generic_visit(node), *after]
        site = self.body.sites.get(node)
        if site is None:
            return self.generic_visit(node)
        frame = ast.Name(_FRAME, ast.Load())
        defer = ast.Constant(self.reach.get(node, links.NOWHERE))
        arguments: list[Any] = [
            self.generic_visit(a) if a is node else self.visit(a) for a in site.arguments
        ]
        keywords = [self.visit(each) for each in site.keywords]
        call = ast.Call(self.body.constant(site.function), [frame, defer, *arguments], keywords)
        return ast.copy_location(call, node)

    def _resolving(self, name: str, at: ast.stmt) -> ast.stmt:
        """Gives a variable its real value. Another path may have left it unbound."""
        unbound, resolve = (self.body.constant(each).id for each in (NameError, resolved))
        text = f"try: {name}\nexcept {unbound}: pass\nelse: {name} = {resolve}({name})"
        statement = ast.parse(text).body[0]
        for node in ast.walk(statement):
            ast.copy_location(node, at)
        return statement


class Rewriter:
    """Rewritten functions by class, original function, and whether the result may be deferred."""

    def __init__(self, rules: Sequence[Rule], wrapper_rules: Sequence[Rule]) -> None:
        self.rules, self._wrapper_rules = rules, wrapper_rules
        # Bounded, since a model may be given a new function for every call.
        self._body = functools.lru_cache(1024)(self._read)
        self._function = functools.lru_cache(1024)(self._write)

    def body(self, owner: type, function: object, place: int = 0) -> Body | str:
        """The sites of the innermost function, or why there can be none."""
        return self._body(owner, function, _Version(function), place)

    def function(self, owner: type, function: object, defers: bool = False, place: int = 0) -> Any:
        """The function with its decorators, rewritten. None if there is nothing to rewrite."""
        return self._function(owner, function, _Version(function), defers, place)

    def _read(self, owner: type, function: object, version: object, place: int) -> Body | str:
        try:
            return Body(owner, source.decorator_chain(function)[-1], self.rules, place)
        except NotRewritable as reason:
            return str(reason)
        except RecursionError:
            return "its forward is too deeply nested"

    def _write(
        self, owner: type, function: object, version: object, defers: bool, place: int
    ) -> Any:
        body = self._read(owner, function, version, place)  # a tree of its own to edit
        if isinstance(body, str) or not body.sites:
            return None
        *wrappers, _ = source.decorator_chain(function)
        result = self._compiled(body, defers and not wrappers)
        for wrapper in reversed(wrappers):
            result = source.rewrapped(self._wrapper(owner, wrapper, place), result)
        return result

    def _wrapper(self, owner: type, wrapper: FunctionType, place: int) -> FunctionType:
        """A wrapper may hand the module to another function in place of the one that it wraps."""
        try:
            body = Body(owner, wrapper, self._wrapper_rules, place)
        except (NotRewritable, RecursionError):
            return wrapper
        return self._compiled(body, False) if body.sites else wrapper

    def _compiled(self, body: Body, defers: bool) -> FunctionType:
        tree = _Editor(body, defers).visit(body.tree)
        module = ast.Name(body.self, ast.Load())
        frame = ast.Call(body.constant(Frame), [body.constant(self), module], [])
        tree.body.insert(0, ast.Assign([ast.Name(_FRAME, ast.Store())], frame))
        return source.compiled(body.function, body.definition, body.constants)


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
