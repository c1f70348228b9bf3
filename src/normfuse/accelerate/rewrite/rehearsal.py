"""What a module's sites would decide if it were called now. The rules are asked, and nothing runs.

This chooses the modules to swap, and is what `report` says until a model has run. No result depends
on it.
"""

import ast
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from normfuse.accelerate import marks
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan import sites
from normfuse.accelerate.plan.guards import UNKNOWN, Value
from normfuse.accelerate.plan.planning import Assumed, Needed, Operand, Pending, Plan, Setting
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import NOBODY, REWRITER, Body
from normfuse.accelerate.rewrite.links import Path
from normfuse.runtime.private.modules import registered

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_CASES = 8
_ANY, _REMADE = Value("any"), Value("remade")  # a tensor, and one that has a recipe


class Delegated(NamedTuple):
    """What a site gives in a rehearsal for a function that it would run rewritten."""

    function: object
    place: int
    takers: frozenset[str]


class Rehearsal:
    def __init__(
        self, module: nn.Module, assumed: Assumed, gives_recipe: Callable[[object], bool]
    ) -> None:
        """`gives_recipe` says whether a child's result would have one."""
        self._module, self._gives_recipe = module, gives_recipe
        self._assumed = assumed._replace(remade={_REMADE.text})
        self._live: dict[str, object] = {"module": module, "mark": marks.UNMARKED, "waiting": ()}
        self.findings: list[Finding] = []
        self.sorts: set[str] = set()  # of the sites that it has
        self.ends_in_a_recipe = False

    def sequence(self, decide: sites.Decide, has_recipe: bool) -> None:
        """A `Sequential`."""
        x: Operand = _REMADE if has_recipe else _ANY
        for count, child in enumerate(children := list(self._module), 1):  # type: ignore[call-overload]
            setting = Setting(NOBODY if count == len(children) else frozenset(["call"]))
            x = self._decided(decide, setting, [self._known(child), x])
            x = _REMADE if self._gives_recipe(child) else x
        self.ends_in_a_recipe = self._has_recipe(x)

    def function(self, body: Body, has_recipe: bool, callers: Sequence[Body] = ()) -> list[Operand]:
        """Gives what it may return. With `has_recipe`, its first argument has one."""
        results: dict[ast.AST, list[Operand]] = {}
        parameters = [each.arg for each in body.tree.args.args if each.arg != body.self]
        remade, returned = set(parameters[:has_recipe]), list[Operand]()

        def cases(node: ast.expr, is_operand: bool) -> list[Operand]:
            givers = body.links.givers.get(node, ()) if is_operand else ()
            if found := [
                x for giver in givers for x in results.get(giver, ()) if isinstance(x, Pending)
            ]:
                return found  # type: ignore[return-value]
            if flow.base(node) in remade or any(map(self._has_recipe, results.get(node, ()))):
                return [_REMADE]
            distinct = {type(value): value for value in _values(node, self._module, body)}
            return [*map(self._known, distinct.values())] or [_ANY]

        for node in body.nodes:
            match = body.matches.get(node) or body.dropped.get(node)
            if not (match or isinstance(node, (ast.Assign, ast.Return))):
                continue
            if not body.may_take(_path_to(node, body), Plan(self._live, Setting(), self._assumed)):
                continue
            if match:
                self.sorts.add(match.sort)
                setting = body.setting(node) if node in body.matches else Setting()
                given = [cases(each, each in match.operands) for each in match.arguments]
                for arguments in itertools.islice(itertools.product(*given), _MOST_CASES):
                    found = results.setdefault(node, [])
                    result: Any = self._decided(match.decide, setting, [*arguments])
                    if isinstance(result, Delegated):
                        inner = REWRITER.body(body.owner, *result)
                        if not isinstance(inner, str) and inner not in (body, *callers):
                            first = getattr(node, "args", [])[:1]
                            passes = any(cases(each, False) == [_REMADE] for each in first)
                            found += self.function(inner, passes, (body, *callers))
                    elif match.sort == "call" and self._gives_recipe(
                        self._live.get(arguments[0].text)
                    ):  # type: ignore[union-attr]
                        found.append(_REMADE)
                    else:
                        found += result if isinstance(result, list) else [result]
            elif isinstance(node, (ast.Assign, ast.Return)) and node.value:
                outcomes = results.get(node.value) or cases(node.value, False)
                is_remade = any(map(self._has_recipe, outcomes))
                remade = (remade | flow.rebound(node)) if is_remade else remade - flow.rebound(node)
                returned += outcomes if isinstance(node, ast.Return) else ()
        self.ends_in_a_recipe = any(map(self._has_recipe, returned))
        return returned

    def _decided(self, decide: sites.Decide, setting: Setting, arguments: list[Operand]) -> Any:
        while True:
            plan = Plan(self._live, setting, self._assumed)
            try:
                result = decide(plan, *arguments)
                if isinstance(result, Pending) and not sites.is_wanted(plan, result):
                    result = result.compute(plan)
            except Needed as needed:
                plan.findings.clear()
                arguments = [x.compute(plan) if x is needed.pending else x for x in arguments]
                continue
            finally:
                self.findings += plan.findings
            return result

    def _known(self, value: object) -> Value:
        self._live[name := f"known{len(self._live)}"] = value
        return Value(name)

    def _has_recipe(self, x: object) -> bool:
        return isinstance(x, Value) and x.text in self._assumed.remade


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
