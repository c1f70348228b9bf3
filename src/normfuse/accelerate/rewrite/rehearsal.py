"""What a module's sites would decide if it were called now. The rules are asked, and nothing runs.

This chooses the modules to swap, and is what `report` says until a model has run. No result depends
on it.
"""

import ast
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from normfuse.accelerate import marks
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan import sites
from normfuse.accelerate.plan.guards import UNKNOWN, Value
from normfuse.accelerate.plan.planning import Assumed, Needed, Operand, Pending, Plan, Setting
from normfuse.accelerate.probe import stock
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import NOBODY, REWRITER, Body
from normfuse.accelerate.rewrite.links import Match, Path
from normfuse.runtime.private.modules import is_leaf, registered

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_CASES = 8
_ANY = Value("any")  # a tensor
SEQUENTIAL = stock.forward(nn.Sequential)

Fed = Mapping[int | str, Value]  # by place or keyword: the arguments that have recipes


class Delegated(NamedTuple):
    """What a site gives in a rehearsal for a function that it would run rewritten."""

    function: object
    place: int
    takers: frozenset[str]


class Stage:
    """The rehearsals of one model. A parent's leads to those of the children that it calls."""

    def __init__(self, call: sites.Decide) -> None:
        self.call, self.remade = call, set[str]()
        self._done: dict[tuple[nn.Module, bool], Rehearsal] = {}

    def rehearsed(self, module: nn.Module, assumed: Assumed, fed: Fed | None = None) -> "Rehearsal":
        found = self._done.get((module, assumed.hooks))
        if found is None or (fed and not found.is_fed):
            self._done[module, assumed.hooks] = found = Rehearsal(self, module, assumed)
            found.run(fed or {})
        return found


class Rehearsal:
    def __init__(self, stage: Stage, module: nn.Module, assumed: Assumed) -> None:
        self._stage, self._module = stage, module
        self._assumed = assumed._replace(remade=stage.remade)
        self._live: dict[str, object] = {"module": module, "mark": marks.UNMARKED, "waiting": ()}
        self.findings: list[Finding] = []
        self.sorts: set[str] = set()  # of the sites that it has
        self.obstacle = ""  # to rewriting its forward
        self.result: Value | None = None  # if that has a recipe
        self.is_fed = False

    def run(self, fed: Fed) -> None:
        self.is_fed = bool(fed)
        owner, returned = marks.owner_of_forward(type(self._module)), list[Operand]()
        if owner.forward is SEQUENTIAL:
            returned = [fed.get(0, _ANY)]
            for count, child in enumerate(children := [*self._module], 1):  # type: ignore[misc]
                setting = Setting(NOBODY if count == len(children) else frozenset(["call"]))
                returned = [self._call(self._stage.call, setting, [self._known(child), *returned])]
        elif owner.forward is not nn.Module.forward:
            body = REWRITER.body(owner, owner.forward, 0, NOBODY)
            self.obstacle = body if isinstance(body, str) else ""
            returned = [] if isinstance(body, str) else self._function(body, fed, ())
        self.result = self._remade(returned)
        # A hook of its own would see that tensor, and only a swapped module looks for hooks.
        self.findings += [Finding(marks.PROTECTION, True)] * bool(fed or self.result)

    def _function(self, body: Body, fed: Fed, callers: Sequence[Body]) -> list[Operand]:
        """Gives what it may return."""
        results: dict[ast.AST, list[Operand]] = {}
        names = [each.arg for each in body.tree.args.args if each.arg != body.self]
        remade = {k if isinstance(k, str) else "".join(names[k : k + 1]): x for k, x in fed.items()}
        returned: list[Operand] = []

        def cases(node: ast.expr, is_operand: bool = False) -> list[Operand]:
            givers = body.links.givers.get(node, ()) if is_operand else ()
            if lazy := [x for g in givers for x in results.get(g, ()) if isinstance(x, Pending)]:
                return [*lazy]
            if x := self._remade(results.get(node, ())) or remade.get(flow.base(node) or "?"):
                return [x]
            distinct = {type(value): value for value in _values(node, self._module, body)}
            return [*map(self._known, distinct.values())] or [_ANY]

        def feeds(call: ast.Call) -> Fed:
            given: list[tuple[int | str, ast.expr]] = [*enumerate(call.args)]
            given += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
            return {key: x for key, node in given if (x := self._remade(cases(node)))}

        def site(node: Any, match: Match) -> Iterator[Operand]:
            setting = body.setting(node) if node in body.matches else Setting()
            given, last = [cases(each, each in match.operands) for each in match.arguments], None
            for arguments in map(list, itertools.islice(itertools.product(*given), _MOST_CASES)):
                if match.sort == "call":  # a loop over children may pass a result along
                    arguments[1] = last if last and len(given[0]) > 1 else arguments[1]
                    yield (result := self._call(match.decide, setting, arguments))
                    last = self._remade([result]) or last
                elif not isinstance(
                    found := self._decided(match.decide, setting, arguments), Delegated
                ):
                    yield found
                elif not isinstance(inner := REWRITER.body(body.owner, *found), str):
                    if inner not in (body, *callers):
                        passed = feeds(node) if isinstance(node, ast.Call) else {}
                        if (
                            passed
                            and getattr(node.args[0] if node.args else 0, "id", "") == body.self
                        ):
                            passed = {
                                k - 1 if isinstance(k, int) else k: x for k, x in passed.items()
                            }
                        yield from self._function(inner, passed, (body, *callers))

        plan = Plan(self._live, Setting(), self._assumed)
        may_take = functools.cache(lambda branch: body.may_take((branch,), plan))
        for node, match, path in _steps(body):
            if not all(map(may_take, path)):
                continue
            if match:
                self.sorts.add(match.sort)
                results[node] = list(site(node, match))
            if isinstance(node, ast.Call) and (match is None or match.sort in ("loss", "rotary")):
                last, passed = None, feeds(node)
                if node.args and getattr(body.matches.get(node.args[0]), "sort", "") == "delegate":
                    results[node] = results.get(node.args[0], [])  # as chunking calls that method
                for each in _values(node.func, self._module, body):  # a stack passes its result on
                    last = self._child(each, {**passed, 0: last} if last else passed)
                    results[node] = [last or _ANY]
            elif isinstance(node, (ast.Assign, ast.Return)) and node.value:
                outcomes = results.get(node.value) or cases(node.value)
                returned += outcomes if isinstance(node, ast.Return) else ()
                for name in flow.rebound(node):
                    remade.pop(name, None)
                    remade.update({name: x} if (x := self._remade(outcomes)) else {})
        return returned

    def _call(self, decide: sites.Decide, setting: Setting, arguments: list[Any]) -> Any:
        result, child = self._decided(decide, setting, arguments), self._live.get(arguments[0].text)
        x = self._remade(arguments[1:2])
        return self._child(child, {0: x} if x else {}) or result

    def _child(self, child: object, fed: Fed) -> Value | None:
        """Its result, if that would have a recipe."""
        if fed and isinstance(child, nn.Module):  # recipes pass only within a swapped module
            self.findings.append(Finding(marks.PROTECTION, True))
        if isinstance(child, nn.Module) and marks.has_python_forward(child) and not is_leaf(child):
            return self._stage.rehearsed(child, self._assumed, fed).result
        return None

    def _decided(self, decide: sites.Decide, setting: Setting, arguments: list[Operand]) -> Any:
        while True:
            plan = Plan(self._live, setting, self._assumed)
            try:
                result = decide(plan, *arguments)
                if isinstance(result, Pending) and not sites.is_wanted(plan, result):
                    result = result.compute(plan)
            except Needed as needed:
                plan.findings = [each for each in plan.findings if not each.is_fused]
                arguments[:] = [x.compute(plan) if x is needed.pending else x for x in arguments]
                continue
            finally:
                self.findings += plan.findings
            return result

    def _known(self, value: object) -> Value:
        self._live[name := f"known{len(self._live)}"] = value
        return Value(name)

    def _remade(self, results: Iterable[object]) -> Value | None:
        """The first that has a recipe."""
        return next(
            (x for x in results if isinstance(x, Value) and x.text in self._stage.remade), None
        )


@functools.lru_cache(maxsize=1024)
def _steps(body: Body) -> list[tuple[ast.AST, Match | None, Path]]:
    """The nodes that a rehearsal looks at, each with its site and the branches that lead to it."""
    matches = ((node, body.matches.get(node) or body.dropped.get(node)) for node in body.nodes)
    kinds = (ast.Assign, ast.Return, ast.Call)
    return [(n, match, _path_to(n, body)) for n, match in matches if match or isinstance(n, kinds)]


def _path_to(node: ast.AST, body: Body) -> Path:
    if (parent := body.parents.get(node)) is None:
        return ()
    if isinstance(parent, ast.If) and node is not parent.test:
        return (*_path_to(parent, body), (parent.test, node in parent.body))
    return _path_to(parent, body)


def _peek(holder: object, name: str) -> Any:
    """An attribute or a method, without running a property. UNKNOWN if it would take one."""
    if isinstance(holder, nn.Module) and name in registered(holder):
        return registered(holder)[name]
    if name in (state := getattr(holder, "__dict__", {})):
        return state[name]
    value = inspect.getattr_static(holder, name, UNKNOWN)
    if inspect.isfunction(value):
        return value.__get__(holder)
    return UNKNOWN if hasattr(type(value), "__get__") or isinstance(holder, ModuleType) else value


def _values(node: ast.AST, module: nn.Module, body: Body) -> list[Any]:
    """All that an expression may stand for, where the module and its file can tell."""
    found: list[Any] = []
    match node:
        case ast.Name(id=name) if name == body.self:
            found = [module]
        case ast.Name(id=name) if name in body.locals:
            found = list(_bound(name, module, body))
        case ast.Name(id=name):
            found = [body.function.__globals__.get(name, UNKNOWN)]
        case ast.Attribute(ast.Call(func=ast.Name(id="super")), name):
            owners = [
                each for each in type(module).__mro__ if each.__name__ == body.definition.owner
            ]
            found = [getattr(super(owner, module), name, UNKNOWN) for owner in owners[-1:]]
        case ast.Attribute(holder, name):
            found = [_peek(each, name) for each in _values(holder, module, body)]
        case ast.Subscript(holder):
            found = [item for each in _values(holder, module, body) for item in _items(each)]
        case ast.Constant(value):
            found = [value]
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            found = [-value]
    return [each for each in found if each is not UNKNOWN]


def _bound(name: str, module: nn.Module, body: Body) -> Iterator[Any]:
    """The children that a loop or an assignment may put in a variable."""
    for source, is_looped in _sources(body).get(name, ()):
        for value in _values(source, module, body):
            yield from _items(value) if is_looped else [value]


@functools.lru_cache(maxsize=1024)
def _sources(body: Body) -> dict[str, list[tuple[ast.expr, bool]]]:
    found = defaultdict[str, list[tuple[ast.expr, bool]]](list)
    for node in body.nodes:
        if isinstance(node, ast.For):
            parts = (each for each in ast.walk(node.iter) if isinstance(each, ast.Attribute))
            for each, name in itertools.product(parts, flow.writes(node.target)):
                found[name] += [(each, True)] * (flow.root(each) == body.self)
        elif isinstance(node, ast.Assign) and flow.root(node.value) == body.self:
            found[flow.assigned(node) or ""].append((node.value, False))
    return found


def _items(container: object) -> Iterator[Any]:
    if type(container) is dict:
        yield from container.values()
    for child in container.children() if isinstance(container, _CONTAINERS) else ():
        yield from _items(child) if isinstance(child, nn.ModuleList) else [child]
