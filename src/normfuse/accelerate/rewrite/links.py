"""Which sites may leave their result undone, and where each such result must be computed.

A lazy result goes to another site: as its operand, or through a variable. On the way there may be
only code without effects, and sites, which announce any call that they make. Before anything else,
the variable is given its real value.
"""

import ast
import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from normfuse.accelerate.rewrite import flow

# The conditions of the `if` statements around a line, each with the branch that leads to it.
Path = tuple[tuple[ast.expr, bool], ...]
_TOLD = ("shape", "size", "ndim", "dim", "device")


class Effect(enum.IntEnum):
    NONE = 0
    ANNOUNCED = 1  # the site computes the waiting results before it runs any of the model's code
    UNKNOWN = 2


class Match(NamedTuple):
    """An expression that a site takes over."""

    sort: str  # by which a `Pending` says whether the site is worth waiting for
    decide: Callable[..., Any]  # takes a plan and the arguments' values, and gives the result
    arguments: Sequence[ast.expr]  # in the order in which the expression evaluated them
    operands: Sequence[ast.expr] = ()  # those that may be lazy
    effect: Effect = Effect.NONE
    gives: bool = True  # whether its result may be lazy
    shares: Collection[str] = ()  # the sorts of site that it can go to and still be used again
    # The links without which it is dropped: "any", "both", "taker", or a chain to a "loss".
    needs: str = ""
    # Whether it replaces only the callee of a call, and gives the function to call in its place.
    is_callee: bool = False
    # Given a later use of its operand and that use's statement, whether it leaves the fusion valid.
    allows: Callable[[ast.AST, ast.Name, ast.AST], bool] | None = None


class _Held(NamedTuple):
    """A lazy result on its way."""

    names: frozenset[str]  # the variables that may hold it
    passed: Effect = Effect.NONE
    is_shared: bool = False


class Links:
    def __init__(self, matches: Mapping[ast.AST, Match], facts: flow.Flow, self_name: str) -> None:
        self._matches, self._flow, self._self = matches, facts, self_name
        self.takers: dict[ast.AST, list[ast.AST]] = defaultdict(list)
        self.givers: dict[ast.AST, list[ast.AST]] = defaultdict(list)  # by a taker's operand
        self.waits: set[ast.AST] = set()  # the givers whose result may pass a call
        self.shared: set[ast.AST] = set()  # the operands that the model uses again
        # By taker: the ways in which such a value may be used other than in arithmetic.
        self.leaks: dict[ast.AST, list[Path]] = defaultdict(list)
        # The variables that get their real values before, or after, a statement.
        self.before: dict[ast.AST, set[str]] = defaultdict(set)
        self.after: dict[ast.AST, set[str]] = defaultdict(set)

        for node, match in matches.items():
            evaluated = list(flow.in_order(node))[:-1]
            for operand in filter(self._gives, match.operands):
                later = evaluated[evaluated.index(operand) + 1 :] if operand in evaluated else []
                if (between := self._effect(later)) < Effect.UNKNOWN:
                    self._link(operand, node, operand, between)
        for statement in facts.following:
            if isinstance(statement, ast.Assign) and self._gives(statement.value):
                self._follow(statement, statement.value)

    def _gives(self, node: ast.AST) -> bool:
        return node in self._matches and self._matches[node].gives

    def _link(self, giver: ast.AST, taker: ast.AST, operand: ast.AST, between: Effect) -> None:
        self.takers[giver].append(taker)
        self.givers[operand].append(giver)
        self.waits.update([giver] * (between > Effect.NONE))

    def _follow(self, start: ast.Assign, giver: ast.AST) -> None:
        if not (name := flow.assigned(start)) or name in self._flow.shared[start]:
            return
        stops: list[tuple[ast.stmt, frozenset[str]]] = []

        def through(statements: Sequence[ast.stmt], held: _Held | None) -> _Held | None:
            """None once no path still holds the result."""
            for statement in statements:
                if held is None:
                    break
                held, stopped = self._pass(statement, giver, before := held)
                stops.extend([(statement, before.names)] * stopped)
                if held is not None and isinstance(statement, ast.If):
                    ends = [
                        end for b in (statement.body, statement.orelse) if (end := through(b, held))
                    ]
                    held = _merged(ends)
            return held

        following = self._flow.following[start]
        left = through(following, _Held(frozenset([name])))
        if giver in self.takers:
            for statement, variables in stops:
                self.before[statement] |= variables
            if left:
                self.after[following[-1]] |= left.names

    def _pass(self, statement: ast.stmt, giver: ast.AST, held: _Held) -> tuple[_Held | None, bool]:
        """What is held after a statement or an `if`'s test, and whether it had to be computed."""
        shares = self._matches[giver].shares
        if "call" in shares and (copy := _copy_of(statement, held.names)):
            if copy not in self._flow.shared[statement]:
                return held._replace(names=held.names | {copy}), False
        head = statement.test if isinstance(statement, ast.If) else statement
        nodes = list(flow.in_order(head))
        uses = self._uses(nodes, held.names)
        takers = [taker for use in uses if (taker := self._taker(statement, use))]
        if uses and len(takers) == len(uses):
            first, use = min(zip(takers, uses, strict=True), key=lambda pair: nodes.index(pair[0]))
            earlier = max(held.passed, self._effect(nodes[: nodes.index(first)]))
            last = all(self._flow.is_last_use(name, statement) for name in held.names)
            last = last and len(uses) == 1 and not held.is_shared
            if earlier < Effect.UNKNOWN and (
                last or self._matches[first].sort in shares or held.is_shared
            ):
                for taker, each in zip(takers, uses, strict=True):
                    self._link(giver, taker, each, earlier)
                if last:
                    return None, False
                self.shared.update(uses)
                for taker in takers:
                    self.leaks[taker] += (
                        self._leaks(statement, held.names, first, use) if taker is first else [()]
                    )
                names = held.names - flow.rebound(statement)
                goes_on = names and not isinstance(statement, ast.Return)
                return _Held(names, Effect.ANNOUNCED, True) if goes_on else None, False
        passed = max(held.passed, self._effect(nodes))
        if uses or passed is Effect.UNKNOWN or held.names & flow.writes(head):
            return None, True
        return held._replace(passed=passed), False

    def _taker(self, statement: ast.stmt, use: ast.AST) -> ast.AST | None:
        """The site that has this use as an operand, if the statement is sure to evaluate it."""
        simple = isinstance(statement, (ast.Assign, ast.Return, ast.Expr))
        if simple and (value := getattr(statement, "value", None)) and use not in self._matches:
            for node in flow.unconditional(value):
                if node in self._matches and use in self._matches[node].operands:
                    return node
        return None

    def _effect(self, nodes: Sequence[ast.AST]) -> Effect:
        def own(node: ast.AST) -> Effect:
            if node in self._matches and self._matches[node].effect < Effect.UNKNOWN:
                if node not in self._matches[node].arguments:  # else it only wraps the expression
                    return self._matches[node].effect
            return Effect.UNKNOWN if flow.has_effect(node, self._self) else Effect.NONE

        return max(map(own, nodes), default=Effect.NONE)

    def _uses(self, nodes: Sequence[ast.AST], names: frozenset[str]) -> list[ast.AST]:
        """The reads of the variables, in inner scopes too.

        Until a site has taken it, a lazy result can tell its shape and its device itself.
        """
        found: list[ast.AST] = []
        for node in nodes:
            if isinstance(node, (ast.Name, *flow.SCOPES)):
                reads = (n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id in names)
                found += [each for each in reads if not isinstance(each.ctx, ast.Store)]
            elif (
                isinstance(node, ast.Attribute)
                and node.attr in _TOLD
                and found[-1:] == [node.value]
            ):
                taken = (self._matches.get(n) for n in nodes[: nodes.index(node)])
                if not any(match and not {*found}.isdisjoint(match.operands) for match in taken):
                    found.pop()
        return found

    def _leaks(
        self, start: ast.stmt, names: frozenset[str], taker: ast.AST, use: ast.AST
    ) -> list[Path]:
        """The ways to a use of a shared value that its taker does not allow."""
        found, allows = list[Path](), self._matches[taker].allows or _is_arithmetic
        own = {n.value for n in ast.walk(taker) if isinstance(n, ast.Attribute) and n.attr in _TOLD}

        def is_allowed(head: ast.AST, names: frozenset[str]) -> bool:
            for node in ast.walk(head):
                if names and isinstance(node, (ast.Break, ast.Continue)):  # which hide later uses
                    return False
                for child in ast.iter_child_nodes(node):
                    if (
                        isinstance(child, ast.Name)
                        and child.id in names
                        and child not in {use, *own}
                    ):
                        is_read = isinstance(child.ctx, ast.Load) or isinstance(node, ast.AugAssign)
                        if is_read and not allows(node, child, head):
                            return False
            return True

        def through(statements: Sequence[ast.stmt], names: frozenset[str], path: Path) -> Any:
            for statement in statements:
                branches = isinstance(statement, ast.If)
                head = statement.test if isinstance(statement, ast.If) else statement
                if copy := _copy_of(statement, names):
                    names |= {copy}
                elif not is_allowed(head, names):
                    found.append(path)
                elif isinstance(statement, (ast.Return, ast.Raise)):
                    return frozenset()
                elif not branches:
                    names -= flow.rebound(statement)
                if names & self._flow.shared[statement]:
                    found.append(path)
                if isinstance(statement, ast.If):
                    then = through(statement.body, names, (*path, (head, True)))  # type: ignore[arg-type]
                    names = then | through(statement.orelse, names, (*path, (head, False)))  # type: ignore[arg-type]
            return names

        statements = [start, *self._flow.following[start]]
        live = through(statements, names, ()) & self._flow.live_after[statements[-1]]
        return [*found, ()] if live else found


def _merged(ends: Sequence[_Held]) -> _Held | None:
    if not ends:
        return None
    names = frozenset[str]().union(*(end.names for end in ends))
    return _Held(names, max(end.passed for end in ends), any(end.is_shared for end in ends))


def _copy_of(statement: ast.stmt, names: frozenset[str]) -> str | None:
    """The variable of `variable = name`."""
    source = getattr(statement, "value", None)
    return flow.assigned(statement) if isinstance(source, ast.Name) and source.id in names else None


def _is_arithmetic(user: ast.AST, use: ast.Name, statement: ast.AST) -> bool:
    """A fused sum's gradient lacks the norm's share, so nobody may hook, store or change it."""
    if isinstance(user, ast.AugAssign):
        return use is not user.target
    return isinstance(user, ast.BinOp) or getattr(user, "attr", None) in flow.METADATA
