"""Which sites may leave their result undone, and where each such result must be computed.

A deferred result goes to another site: as its operand, or through a variable. On the way there may
be only code without effects, and calls that announce themselves first. Before anything else, the
variable is given its real value.
"""

import ast
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from normfuse.accelerate.rewrite import flow

# A tensor's methods that only describe it or view it, and after which nobody names a layer.
_INERT = frozenset(
    "size dim view view_as reshape unflatten unsqueeze transpose permute chunk unbind".split()
)
_SIMPLE = (ast.Assign, ast.Return, ast.Expr)


class Effect(enum.IntEnum):
    NONE = 0
    ANNOUNCED = 1  # the site tells the waiting results before it runs any of the model's code
    UNKNOWN = 2


# How far a site's result may travel. The rewritten code holds these as plain numbers.
NOWHERE, STRAIGHT, PAST_CALLS, SHARED = range(4)


class Linkable(Protocol):
    @property
    def operands(self) -> Sequence[ast.expr]: ...
    @property
    def effect(self) -> Effect: ...
    @property
    def shares(self) -> bool: ...


class Links:
    def __init__(self, sites: Mapping[ast.AST, Linkable], facts: flow.Flow) -> None:
        self._sites, self._flow = sites, facts
        self.reach: dict[ast.AST, int] = {}
        self.takers: dict[ast.AST, list[ast.AST]] = defaultdict(list)
        # The variables that get their real values before, or after, a statement.
        self.before: dict[ast.AST, set[str]] = defaultdict(set)
        self.after: dict[ast.AST, set[str]] = defaultdict(set)

        for node, site in sites.items():
            evaluated = list(_evaluated(node))[:-1]
            for operand in filter(sites.__contains__, site.operands):
                self._link(operand, node, self._effect(evaluated[evaluated.index(operand) + 1 :]))
        for statement in facts.following:
            name, value = flow.assigned(statement), getattr(statement, "value", None)
            if name and value and value in sites and name not in facts.shared[statement]:
                self._follow(statement, name, value)

    def _link(self, giver: ast.AST, taker: ast.AST, between: Effect, shared: bool = False) -> None:
        if between < Effect.UNKNOWN:
            reach = SHARED if shared else PAST_CALLS if between else STRAIGHT
            self.reach[giver] = max(reach, self.reach.get(giver, NOWHERE))
            self.takers[giver].append(taker)

    def _follow(self, start: ast.stmt, name: str, giver: ast.AST) -> None:
        stops: list[ast.stmt] = []

        def through(statements: Sequence[ast.stmt], passed: Effect | None) -> Effect | None:
            """What has run since `start`. None once no path still holds the deferred result."""
            for statement in statements:
                if passed is None:
                    break
                head = statement.test if isinstance(statement, ast.If) else statement
                nodes = list(_evaluated(head))
                uses = _uses(nodes, name)
                if len(uses) == 1 and (taker := self._taker(statement, uses[0])):
                    earlier = max(passed, self._effect(nodes[: nodes.index(taker)]))
                    last = self._flow.is_last_use(name, statement)
                    if earlier < Effect.UNKNOWN and (last or self._sites[giver].shares):
                        self._link(giver, taker, earlier, shared=not last)
                        passed = None if last else Effect.ANNOUNCED
                        continue
                passed = max(passed, self._effect(nodes))
                if uses or passed is Effect.UNKNOWN or name in flow.writes(head):
                    stops.append(statement)
                    return None
                if isinstance(statement, ast.If):
                    ends = [through(block, passed) for block in (statement.body, statement.orelse)]
                    passed = max((end for end in ends if end is not None), default=None)
            return passed

        following = self._flow.following[start]
        unresolved = through(following, Effect.NONE) is not None
        if giver in self.reach:
            for statement in stops:
                self.before[statement].add(name)
            if unresolved:
                self.after[following[-1]].add(name)

    def _taker(self, statement: ast.stmt, use: ast.AST) -> ast.AST | None:
        """The site that has this use as an operand, if the statement is sure to evaluate it."""
        if isinstance(statement, _SIMPLE) and statement.value and use not in self._sites:
            for node in flow.unconditional(statement.value):
                if node in self._sites and use in self._sites[node].operands:
                    return node
        return None

    def _effect(self, nodes: Sequence[ast.AST]) -> Effect:
        return max(map(self._own_effect, nodes), default=Effect.NONE)

    def _own_effect(self, node: ast.AST) -> Effect:
        match node:
            case ast.Call() if node in self._sites and self._sites[node].effect < Effect.UNKNOWN:
                return self._sites[node].effect
            case ast.Call(func=ast.Attribute(attr=name)) if node not in self._sites:
                return Effect.NONE if name in _INERT else Effect.UNKNOWN
            case ast.Call() | ast.NamedExpr() | ast.Starred():
                return Effect.UNKNOWN
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return Effect.UNKNOWN
            case ast.stmt() if not isinstance(node, (ast.Assign, ast.Expr, ast.Pass)):
                return Effect.UNKNOWN
        return Effect.UNKNOWN if isinstance(node, flow.SCOPES) else Effect.NONE


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Each node after those that are evaluated before it. An inner scope counts as one."""
    children = [] if isinstance(node, flow.SCOPES) else list(ast.iter_child_nodes(node))
    for child in children[::-1] if isinstance(node, ast.Assign) else children:
        yield from _evaluated(child)
    yield node


def _uses(nodes: Sequence[ast.AST], name: str) -> list[ast.AST]:
    """The reads of a variable, other than of its `ndim`, which a deferred result has too."""
    ranks = {n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr == "ndim"}
    names = (n for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store))
    return [node for node in names if node.id == name and node not in ranks]
