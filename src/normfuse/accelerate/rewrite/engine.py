"""Turns the expressions that rules match into sites, and keeps the rewritten function."""

import ast
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from normfuse.accelerate import marks
from normfuse.accelerate.plan import sites
from normfuse.accelerate.plan.planning import Plan, Setting
from normfuse.accelerate.probe.sandbox import ABSENT
from normfuse.accelerate.recognize import children
from normfuse.accelerate.rewrite import flow, settings, source
from normfuse.accelerate.rewrite.links import Links, Match, Path
from normfuse.accelerate.rewrite.source import NotRewritable
from normfuse.runtime.private import modes

# Takes a node and the function that it is in.
Matcher = Callable[[ast.expr, "Body"], Match | None]
NOBODY = frozenset[str]()

_MARK, _WAITING, _CHILDREN = "_normfuse_mark", "_normfuse_waiting", "_normfuse_children"
NOTES = "_normfuse_notes"  # a site that has this among its arguments gets one dict for each call
# With these a function could see the variables that rewriting adds.
_INTROSPECTION = {"locals", "vars", "dir", "eval", "exec"}
_FRAME_ACCESS = {"_getframe", "currentframe", "f_locals"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Body:
    """A function's tree, with what the rules have matched in it."""

    def __init__(
        self,
        owner: Any,
        function: FunctionType,
        matchers: Sequence[Matcher],
        place: int,
        takers: frozenset[str],
    ) -> None:
        """`place` is the module's among the parameters. The result may go undone to `takers`."""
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
        nodes = (node for statement in self.tree.body for node in flow.in_order(statement))
        self.nodes = [node for node in nodes if not isinstance(node, flow.SCOPES)]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self._returned = {
            node.value: takers
            for node in self.nodes
            if isinstance(node, ast.Return) and node not in self.flow.guarded
        }
        self.matches: dict[ast.AST, Match] = {}
        for node in self.nodes:
            found = (match(node, self) for match in matchers) if isinstance(node, ast.expr) else ()
            if first := next(filter(None, found), None):
                self.matches[node] = first
        self.dropped: dict[ast.AST, Match] = {}
        while True:
            self.links = Links(self.matches, self.flow, self.self)
            self._reached: dict[ast.AST, frozenset[str]] = {}
            if not (idle := [node for node in self.matches if not self._is_needed(node)]):
                break
            self.dropped |= {node: self.matches.pop(node) for node in idle}

    def _is_needed(self, node: ast.AST) -> bool:
        match, gives = self.matches[node], bool(self.takers(node))
        takes = any(each in self.links.givers for each in match.operands)
        links = {"any": gives or takes, "both": gives and takes, "taker": gives, "": True}
        return links[match.needs] if match.needs in links else match.needs in self.reaches(node)

    def reaches(self, node: ast.AST) -> frozenset[str]:
        """Its takers, and theirs for as far as no child is called."""
        if node not in self._reached:
            onward = [n for n in self.links.takers.get(node, ()) if not self.matches[n].effect]
            self._reached[node] = self.takers(node).union(*map(self.reaches, onward))
        return self._reached[node]

    def takers(self, node: ast.AST) -> frozenset[str]:
        outside = self._returned.get(node, NOBODY) if self.matches[node].gives else NOBODY  # type: ignore[call-overload]
        return (
            frozenset(self.matches[each].sort for each in self.links.takers.get(node, ())) | outside
        )

    def setting(self, node: ast.AST) -> Setting:
        places = list(enumerate((match := self.matches[node]).arguments))
        operands = [n for n, each in places if each in match.operands and each in self.links.givers]
        shared = [n for n, each in places if each in self.links.shared]
        paths = self.links.leaks.get(node)
        leaks = functools.partial(self._may_leak, paths) if paths else None
        waits = node in self.links.waits
        takers, reaches = self.takers(node), self.reaches(node)
        return Setting(takers, waits, operands, shared, leaks, reaches, match.sort)

    def _may_leak(self, paths: Sequence[Path], plan: Plan) -> bool:
        stores = any(
            isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) for n in self.nodes
        )
        return (stores and any(paths)) or any(self.may_take(path, plan) for path in paths)

    def may_take(self, path: Path, plan: Plan) -> bool:
        """Whether the module's settings leave these branches open."""

        def read(name: str) -> object:
            own = children.child(plan, plan.module, self.owner)
            if own is None or (plan.assumed and name == "training"):
                return ABSENT
            value = children.attribute(plan, own, name)
            if (found := children.setting(plan, value)) is not ABSENT:
                return found
            return settings.SOMETHING if isinstance(plan.peek(value), nn.Module) else ABSENT

        return all(settings.truth(test, self.self, read) is not (not way) for test, way in path)


class _Editor(ast.NodeTransformer):
    def __init__(self, body: Body) -> None:
        self.body, self.constants = body, dict[str, object]()
        self._children: set[str] = set()  # the names that are read from `_modules`
        self._site = f"{_MARK}, {body.self}, {_WAITING}"

    def edited(self) -> FunctionType:
        tree, state = self.visit(self.body.tree), f"{self.body.self}.__dict__"
        key, unmarked = repr(marks.MARK), self._name(marks.UNMARKED)
        lines = [f"{_MARK} = {state}[{key}] if {key} in {state} else {unmarked}"]
        lines.append(f"{_WAITING} = {'{}' if self.body.links.waits else '()'}")
        given = (each for match in self.body.matches.values() for each in match.arguments)
        lines += [f"{NOTES} = {{}}"] * any(getattr(each, "id", "") == NOTES for each in given)
        if self._children:
            lines.append(
                f"{_CHILDREN} = {modes.CHILDREN.format(state)} if {self._is_usual()} else ()"
            )
        tree.body[:0] = [_parsed(line, tree) for line in lines]
        return source.compiled(self.body.function, self.body.definition, self.constants)

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt) and node is not self.body.tree:
            before, after = (
                [self._resolving(name, node) for name in sorted(table.get(node, ()))]
                for table in (self.body.links.before, self.body.links.after)
            )
            return [*before, self.generic_visit(node), *after]
        if (match := self.body.matches.get(node)) is None:
            return self.generic_visit(node)
        site = sites.Site(match.decide, len(match.arguments), self.body.setting(node))
        call: Any = _parsed(f"{self._name(site)}.run({self._site})", node).value
        call.args += [
            self.generic_visit(a) if a is node else self.visit(a) for a in match.arguments
        ]
        if match.sort == "call":
            call.args[3] = self._child(call.args[3])
        if match.is_callee and isinstance(node, ast.Call):
            arguments, keywords = ([*map(self.visit, each)] for each in (node.args, node.keywords))
            call = ast.copy_location(ast.Call(call, arguments, keywords), node)
        return call

    def _child(self, node: ast.expr) -> Any:
        """`self.name`, which for a child first spends a microsecond on failing."""
        match node:
            case ast.Attribute(ast.Name(id=self.body.self), name) if not name.startswith("__"):
                self._children.add(name)
                found = f"{name!r} in {_CHILDREN} and {name!r} not in {self.body.self}.__dict__"
                return _parsed(
                    f"{_CHILDREN}[{name!r}] if {found} else {ast.unparse(node)}", node
                ).value
        return node

    def _is_usual(self) -> str:
        """An expression for whether the module's classes leave those names to `nn.Module`."""
        owner, hidden = self.body.owner, {*self._children, "__getattr__", "__getattribute__"}
        classes = [each for each in owner.__mro__ if each not in nn.Module.__mro__]
        kind = f"{self._name(type)}({self.body.self})"
        tests = [f"{kind}.__dict__.get({marks.ORIGINAL!r}) is {self._name(owner)}"]
        tests += [f"{self._name(vars(c).keys())}.isdisjoint({self._name(hidden)})" for c in classes]
        return " and ".join(tests)

    def _resolving(self, name: str, at: ast.stmt) -> Any:
        """Gives a variable its real value. Another path may have left it unbound."""
        unbound, kind, lazy, resolved = map(
            self._name, (NameError, type, sites.Lazy, sites.resolved)
        )
        given = f"if {kind}({name}) is {lazy}: {name} = {resolved}({self._site}, {name})"
        return _parsed(f"try: {name}\nexcept {unbound}: pass\nelse:\n {given}", at)

    def _name(self, value: object) -> str:
        """A free variable, so that nothing is added to the model's globals."""
        known = (name for name, each in self.constants.items() if each is value)
        self.constants[name := next(known, f"_normfuse_{len(self.constants)}")] = value
        return name


def _parsed(text: str, at: ast.AST) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


class Rewriter:
    def __init__(self) -> None:
        self.matchers: list[Matcher] = []  # the first that matches an expression has it
        self.wrapper_matchers: list[Matcher] = []  # for decorators
        # Bounded, since a model may be given a new function for every call.
        self._body = functools.lru_cache(1024)(self._read)
        self._function = functools.lru_cache(1024)(self._write)
        # Python 3.11 has one count of a tree's depth for all threads, and raises if another parses.
        self._parsing = threading.RLock()

    def body(self, owner: type, function: object, place: int, takers: frozenset[str]) -> Body | str:
        """The innermost function's, or why it cannot be rewritten."""
        with self._parsing:
            return self._body(owner, function, _Version(function), place, takers)

    def function(
        self,
        plan: Plan,
        owner: type,
        function: object,
        place: int = 0,
        takers: frozenset[str] = NOBODY,
    ) -> FunctionType | None:
        """The function with its decorators, rewritten. The guard sees any change to them."""
        for each in (version := _Version(function)).functions:
            for name in _Version.PARTS:
                plan.fixed(f"{{}}.{name}", each)
        with self._parsing:
            return self._function(owner, function, version, place, takers)

    def _read(
        self, owner: type, function: object, version: object, place: int, takers: frozenset[str]
    ) -> Body | str:
        try:
            *wrappers, inner = source.decorator_chain(function)
            return Body(owner, inner, self.matchers, place, NOBODY if wrappers else takers)
        except NotRewritable as reason:
            return str(reason)
        except RecursionError:
            return "its forward is too deeply nested"

    def _write(
        self, owner: type, function: object, version: object, place: int, takers: frozenset[str]
    ) -> FunctionType | None:
        body = self._read(owner, function, version, place, takers)  # a tree of its own to edit
        if isinstance(body, str) or not body.matches:
            return None
        result = _Editor(body).edited()
        for wrapper in reversed(source.decorator_chain(function)[:-1]):
            result = source.rewrapped(self._wrapper(owner, wrapper, place), result)
        return result

    def _wrapper(self, owner: type, wrapper: FunctionType, place: int) -> FunctionType:
        """A wrapper may hand the module to another function in place of the one that it wraps."""
        try:
            body = Body(owner, wrapper, self.wrapper_matchers, place, NOBODY)
        except (NotRewritable, RecursionError):
            return wrapper
        return _Editor(body).edited() if body.matches else wrapper


REWRITER = Rewriter()  # rules/__init__.py gives it its matchers


class _Version:
    """What can change inside a function object, as it does when a notebook reloads a file."""

    PARTS = ("__code__", "__defaults__", "__kwdefaults__")

    def __init__(self, function: object) -> None:
        self.functions: list[FunctionType] = []
        while type(function) is FunctionType and function not in self.functions:
            self.functions.append(function)
            function = function.__dict__.get("__wrapped__")
        # Held, so that their ids stay theirs.
        self._parts = [getattr(each, name) for each in self.functions for name in self.PARTS]
        self._ids = tuple(map(id, self._parts))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: Any) -> bool:
        return bool(self._ids == other._ids)
