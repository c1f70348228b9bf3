"""What a function's syntax says: last uses, aliases, and effects. A doubt counts against fusing."""

import ast
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

SCOPES = (
    ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda,
    ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp,
)  # fmt: skip
LOOPS = (ast.For, ast.While)
_EFFECTS = (ast.Call, ast.NamedExpr, *SCOPES)
# These evaluate each of their children once, in the order of their fields.
_IN_ORDER = (
    ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Tuple, ast.List
)  # fmt: skip
# A tensor's methods that have no effect: those that describe it, and those whose result may share
# its memory.
METADATA = frozenset("shape size dtype device ndim dim".split())
_VIEWS = frozenset(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute movedim "
    "narrow select chunk split unbind expand detach contiguous to type_as float t".split()
)
_QUERIES = ("hasattr", "isinstance", "len")
_Values = dict[str, frozenset[object]]  # by variable: tokens for the tensors that it may hold


def reads(*nodes: ast.AST) -> set[str]:
    found = set()
    for node in (each for root in nodes for each in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def writes(*nodes: ast.AST) -> set[str]:
    names = (each for root in nodes for each in ast.walk(root) if isinstance(each, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def assigned(statement: ast.AST) -> str | None:
    """The variable of `variable = value`."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def root(node: ast.expr) -> str | None:
    """The variable that a chain of attributes and subscripts starts from."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def is_pure(node: ast.AST) -> bool:
    """Whether an expression only reads: it has no call and no assignment."""
    return not any(isinstance(each, _EFFECTS) for each in ast.walk(node))


def has_effect(node: ast.AST, self: str) -> bool:
    """Whether evaluating the node itself, after its children, may change anything."""
    match node:
        case ast.Call(func=ast.Attribute(holder, name)):
            # A module may have methods of these names too.
            modules = root(holder) == self and (
                isinstance(holder, ast.Name) or name in ("to", "float")
            )
            return modules or name not in _VIEWS | METADATA
        case ast.Call(func=function):
            return getattr(function, "id", None) not in _QUERIES
        case ast.Attribute(ctx=context) | ast.Subscript(ctx=context):
            return not isinstance(context, ast.Load)
        case ast.stmt():
            return not isinstance(node, (ast.Assign, ast.Expr, ast.Pass))
    return isinstance(node, (ast.NamedExpr, ast.Starred, *SCOPES))


def base(node: ast.expr) -> str | None:
    """The variable of which an expression may be a view."""
    match node:
        case ast.Call(func=ast.Attribute(holder, name)) if name in _VIEWS:
            return base(holder)
        case ast.Attribute(holder) | ast.Subscript(holder):
            return base(holder)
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
                found += [function.value, *arguments[: root(function) in ("torch", "F")]]
            return [*found, *arguments[: "inplace" in named]]
    return []


def may_be_tensors(*nodes: ast.AST) -> bool:
    return not any(isinstance(n, (ast.Constant, ast.Tuple, ast.List, ast.JoinedStr)) for n in nodes)


def in_order(node: ast.AST) -> Iterator[ast.AST]:
    """Each node after those that are evaluated before it. An inner scope counts as one."""
    children = [] if isinstance(node, SCOPES) else list(ast.iter_child_nodes(node))
    for child in children[::-1] if isinstance(node, ast.Assign) else children:
        yield from in_order(child)
    yield node


def unconditional(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression that are evaluated whenever it is."""
    yield node
    for child in ast.iter_child_nodes(node) if isinstance(node, _IN_ORDER) else ():
        yield from unconditional(child)


def blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside a compound one."""
    if isinstance(statement, SCOPES):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = ("body", "orelse", "finalbody")
    return [block for part in parts for field in fields if (block := getattr(part, field, None))]


class Flow:
    """Liveness for each statement of a function, and what the function changes in place."""

    def __init__(self, function: ast.FunctionDef, cells: Collection[str]) -> None:
        """`cells` are the variables that the compiler found an inner function to use."""
        self.live_after: dict[ast.stmt, set[str]] = {}
        # The variables that may be read at any moment: by a closure, or after an exception.
        self.shared: dict[ast.stmt, set[str]] = {}
        # What runs next, up to the end of the innermost block that is no branch of an `if`.
        self.following: dict[ast.stmt, list[ast.stmt]] = {}
        self.guarded: set[ast.stmt] = set()  # inside a `with` or a `try`

        self._body, shared = function.body, set(cells)
        for node in (each for statement in function.body for each in ast.walk(statement)):
            if isinstance(node, SCOPES):
                # In `cells`, private names are mangled.
                shared |= {name for name in reads(node) if name.startswith("__")}
            elif isinstance(node, (ast.Global, ast.Nonlocal)):
                shared.update(node.names)
        self._block(function.body, set(), set(), shared, [])

    def is_last_use(self, name: str, statement: ast.stmt) -> bool:
        """Whether nothing can read the variable's present value after this statement."""
        dead = name in rebound(statement) or name not in self.live_after[statement]
        return dead and name not in self.shared[statement]

    @functools.cached_property
    def overwritten(self) -> set[ast.expr]:
        """The arguments of calls whose memory the same function may change afterwards."""
        found, passed = set[ast.expr](), defaultdict[object, set[ast.expr]](set)

        def held(node: ast.expr, values: _Values) -> frozenset[object]:
            name = base(node)
            return values.get(name, frozenset([name])) if name else frozenset([object()])

        def simple(statement: ast.stmt, values: _Values) -> None:
            for node in in_order(statement):
                if isinstance(node, ast.Call):
                    for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
                        for token in held(argument, values):
                            passed[token].add(argument)
                for target in _changed(node):
                    found.update(*(passed[token] for token in held(target, values)))
            if isinstance(statement, ast.Assign):
                sources = getattr(statement.value, "elts", [statement.value])
                tokens = frozenset[object]().union(*(held(each, values) for each in sources))
                values.update(dict.fromkeys(rebound(statement), tokens))

        def through(statements: Sequence[ast.stmt], values: _Values) -> _Values:
            values = dict(values)
            for statement in statements:
                if not (inner := blocks(statement)):
                    simple(statement, values)
                for block in inner * (2 if isinstance(statement, LOOPS) else 1):
                    for name, tokens in through(block, values).items():
                        values[name] = tokens | values.get(name, {name})
            return values

        through(self._body, {})
        return found

    def _block(
        self,
        block: Sequence[ast.stmt],
        live: set[str],
        jumps: set[str],
        shared: set[str],
        following: list[ast.stmt],
    ) -> set[str]:
        """The variables that are live before the block. `jumps` are so at a break or continue."""
        for statement in reversed(block):
            live = set() if isinstance(statement, ast.Return) else live
            self.live_after[statement], self.shared[statement] = live, shared
            self.following[statement] = following
            live = self._statement(statement, live, jumps, shared, following)
            following = [statement, *following]
        return live

    def _statement(
        self,
        statement: ast.stmt,
        live: set[str],
        jumps: set[str],
        shared: set[str],
        following: list[ast.stmt],
    ) -> set[str]:
        if isinstance(statement, ast.Assign):
            return (live - rebound(statement)) | reads(statement)
        if isinstance(statement, (ast.Break, ast.Continue)):
            return jumps
        if isinstance(statement, ast.If):
            branches = (statement.body, statement.orelse)
            before = [self._block(each, live, jumps, shared, following) for each in branches]
            return reads(statement.test).union(*before)
        if isinstance(statement, LOOPS):
            head = statement.test if isinstance(statement, ast.While) else statement.target
            again = live | reads(head) | self._block(statement.orelse, live, jumps, shared, [])
            for _ in range(2):  # the second pass has what the next iteration reads
                again = again | self._block(statement.body, again, again, shared, [])
            return again | reads(getattr(statement, "iter", head))

        if inner := blocks(statement):
            # An exception may leave the block anywhere, and be caught or suppressed.
            others = [each for block in inner[1:] for each in block]
            others += [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            after = live | jumps | reads(*others)
            for block in inner:
                self._block(block, after, jumps, shared | after, [])
            self.guarded.update(each for each in ast.walk(statement) if isinstance(each, ast.stmt))
            return after | reads(statement)
        return live | reads(statement)


def rebound(statement: ast.stmt) -> set[str]:
    written = statement.targets if isinstance(statement, ast.Assign) else []
    targets = [each for target in written for each in getattr(target, "elts", [target])]
    return {target.id for target in targets if isinstance(target, ast.Name)}
