"""From a live function to its syntax tree, and from an edited tree back to a function."""

import __future__

import ast
import contextlib
import copy
import functools
import linecache
import re
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from normfuse.accelerate.probe.code import contents, nested

_ANNOTATIONS = __future__.annotations.compiler_flag


class NotRewritable(Exception):
    """Why a function is left to run as it was written."""


class Definition(NamedTuple):
    tree: ast.FunctionDef
    owner: str  # the class around it, by which Python mangles private names


def definition(function: FunctionType) -> Definition:
    """A fresh tree, from text that is known to compile to the code that is running."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text:
        raise NotRewritable("the source of its forward is not available")
    flags, filename = code.co_flags & _ANNOTATIONS, code.co_filename
    whole, definitions = _parsed(text, filename)
    found = definitions.get((code.co_name, code.co_firstlineno), [])
    # A notebook compiles each statement of a cell on its own, which can give other bytecode.
    alone = [each for each in whole.body if (each.end_lineno or 0) >= code.co_firstlineno]
    parts: list[ast.Module | ast.stmt] = [whole, *alone[:1]]
    if len(found) != 1 or not any(code in _codes(part, filename, flags) for part in parts):
        raise NotRewritable("the source of its forward is not the code that is running")
    node, owner = copy.deepcopy(found[0])
    tree: Any = ast.copy_location(ast.parse("def _(): pass").body[0], node)
    tree.name, tree.args, tree.body = code.co_name, node.args, node.body
    if isinstance(node, ast.Lambda):
        tree.body = [ast.copy_location(ast.Return(node.body), node.body)]
    return Definition(tree, owner)


@contextlib.contextmanager
def _quietly(filename: str) -> Iterator[None]:
    """The import has shown the file's warnings. `catch_warnings` would touch other threads' too."""
    filters: Any = warnings.filters
    filters.insert(
        0, own := ("ignore", None, Warning, re.compile(re.escape(filename.removesuffix(".py"))), 0)
    )
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # someone has reset the filters
            filters.remove(own)


@functools.lru_cache(maxsize=16)
def _codes(part: ast.Module | ast.stmt, filename: str, flags: int) -> set[CodeType]:
    whole = part if isinstance(part, ast.Module) else ast.Module([part], [])
    try:
        with _quietly(filename):
            return set(nested(compile(whole, filename, "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return set()


@functools.lru_cache(maxsize=8)
def _parsed(text: str, filename: str) -> tuple[ast.Module, dict[tuple[str, int], list[Any]]]:
    """A file's tree, and every function's node by its name and first line."""
    try:
        with _quietly(filename):
            tree = ast.parse(text, filename)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    definitions: dict[tuple[str, int], list[Any]] = {}
    pending: list[tuple[ast.AST, str]] = [(tree, "_")]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), []).append((node, owner))
        elif isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            definitions.setdefault((node.name, line), []).append((node, owner))
        elif isinstance(node, ast.ClassDef):
            owner = node.name
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    return tree, definitions


def compiled(
    function: FunctionType, edited: Definition, constants: Mapping[str, object]
) -> FunctionType:
    """The edited function, with the original's globals, closure, file and line numbers.

    `constants` become free variables, so that nothing is added to the model's globals.
    """
    original, (tree, owner) = function.__code__, edited
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in constants.items()}
    # The scaffold is compiled and never run. It gives each name the scope that it had.
    declaration = "pass" if owner in cells else f"global {owner}"
    scaffold: Any = ast.parse(f"def _({', '.join(cells)}):\n {declaration}\n class {owner}: pass")
    scaffold.body[0].body[1].body = [tree]
    flags = original.co_flags & _ANNOTATIONS
    with _quietly(original.co_filename):
        code = compile(
            ast.fix_missing_locations(scaffold), original.co_filename, "exec", flags, True
        )
    for _ in ("scaffold", "class", "function"):  # a default's lambda comes before its function
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return _like(function, code, [cells.get(name, CellType()) for name in code.co_freevars])


def decorator_chain(function: Any) -> list[FunctionType]:
    """The function and all that it wraps, outermost first."""
    chain = [function]
    while isinstance(chain[-1], FunctionType):
        inner = getattr(chain[-1], "__wrapped__", None)
        if inner is None:
            return chain
        if inner in chain or not holds(chain[-1], inner):
            break
        chain.append(inner)
    raise NotRewritable("its forward has a decorator that cannot be copied")


def holds(function: FunctionType, value: object) -> bool:
    """Whether the value is in the function's closure."""
    return any(contents(cell) is value for cell in function.__closure__ or ())


def rewrapped(wrapper: Any, inner: object, itself: bool = False) -> FunctionType:
    """A decorator's wrapper around another function. The decorator does not run again.

    With `itself`, where the wrapper refers to itself, the copy refers to the copy.
    """
    own = CellType()
    replacements = {id(wrapper.__wrapped__): CellType(inner)}
    if itself:
        replacements[id(wrapper)] = own
    cells = [replacements.get(id(contents(cell)), cell) for cell in wrapper.__closure__]
    own.cell_contents = result = _like(wrapper, wrapper.__code__, cells)
    return result


def _like(function: FunctionType, code: CodeType, cells: list[CellType]) -> FunctionType:
    result = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
    # The very same __dict__, for a decorator that keeps state on the function.
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(result, name, getattr(function, name))
    return result
