"""What a function's syntax says about its variables. Every doubt is resolved towards "in use"."""

import ast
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


def may_be_tensors(*nodes: ast.AST) -> bool:
    return not any(isinstance(n, (ast.Constant, ast.Tuple, ast.List, ast.JoinedStr)) for n in nodes)


def in_order(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of one scope, each after its children."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, SCOPES):
            yield from in_order(child)
    yield node


def leading(statement: ast.stmt) -> list[ast.AST]:
    """The nodes that a statement is sure to evaluate before it has any effect, and that call."""
    found: list[ast.AST] = []

    def visit(node: ast.AST) -> bool:
        if isinstance(node, _IN_ORDER):
            if not all(map(visit, ast.iter_child_nodes(node))):
                return False
        elif isinstance(node, ast.Starred) or not is_pure(node):
            return False
        found.append(node)
        return not isinstance(node, ast.Call)

    if isinstance(statement, (ast.Assign, ast.Return, ast.Expr)) and statement.value:
        visit(statement.value)
    return found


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
    """Liveness, for each statement of a function."""

    def __init__(self, function: ast.FunctionDef, cells: Collection[str]) -> None:
        """`cells` are the variables that the compiler found an inner function to use."""
        self.live_after: dict[ast.stmt, set[str]] = {}
        # The variables that may be read at any moment: by a closure, or after an exception.
        self.shared: dict[ast.stmt, set[str]] = {}
        # What runs next, up to the end of the innermost block that is no branch of an `if`.
        self.following: dict[ast.stmt, list[ast.stmt]] = {}
        self.guarded: set[ast.stmt] = set()  # inside a `with` or a `try`

        shared = set(cells)
        for node in (each for statement in function.body for each in ast.walk(statement)):
            if isinstance(node, SCOPES):
                # In `cells`, private names are mangled.
                shared |= {name for name in reads(node) if name.startswith("__")}
            elif isinstance(node, (ast.Global, ast.Nonlocal)):
                shared.update(node.names)
        self._block(function.body, set(), set(), shared, [])

    def is_last_use(self, name: str, statement: ast.stmt) -> bool:
        """Whether nothing can read the variable's present value after this statement."""
        rebound = isinstance(statement, ast.Assign) and name in _rebound(statement)
        return name not in self.shared[statement] and (
            rebound or name not in self.live_after[statement]
        )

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
            return (live - _rebound(statement)) | reads(statement)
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


def _rebound(statement: ast.Assign) -> set[str]:
    targets = [each for target in statement.targets for each in getattr(target, "elts", [target])]
    return {target.id for target in targets if isinstance(target, ast.Name)}
