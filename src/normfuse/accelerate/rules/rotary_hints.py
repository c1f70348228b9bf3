"""Which calls are worth a probe for a rotary embedding, and which a row in the report.

Names count here, since no result depends on a hint.
"""

import ast
import functools
import inspect
import re
from collections import defaultdict
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from normfuse.accelerate.probe import code, stock
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rules import delegates, expressions

_JOINS = {"cat", "concat", "concatenate", "stack", "flip", "roll", "view_as_complex"}
_NAME = re.compile(r"rotary|rotat|(?<!p)rope|(?<![a-z])rot(?![a-z])", re.IGNORECASE)


class Hint(NamedTuple):
    """What a call's place in its function says."""

    is_named: bool = False
    is_for_both: bool = False  # as one for the queries and the keys is
    owner: type | None = None  # if it is of the module's own method
    is_global: bool = False


def of(node: ast.Call, body: Body) -> Hint | None:
    """None if it needs no site, or has one as `child(x)`."""
    callee, count = node.func, len(node.args) + len(node.keywords)
    is_method = delegates.is_method(callee, body)
    if not count or not (is_method or flow.is_pure(callee)):
        return None
    is_named = bool(_NAME.search(ast.unparse(callee)))
    if is_method:
        hint = Hint(is_named, _is_for_both(node, body))
        function = inspect.getattr_static(body.owner, getattr(callee, "attr", ""), None)
        is_likely = (hint.is_for_both or is_named) and judged(hint, function, body.owner)[0]
        return hint._replace(owner=body.owner) if is_likely else None
    defined = (getattr(each, "name", None) for each in ast.walk(body.tree))
    if (root := flow.root(callee)) in body.locals and root != body.self and is_named:
        hint = Hint(True, _is_for_both(node, body))  # the module is given its rotary embedding
        is_a_tensors = hasattr(Tensor, getattr(callee, "attr", ""))
        return hint if hint.is_for_both and not is_a_tensors and root not in defined else None
    if count == 1 or expressions.is_known(callee) or delegates.match_handover(node, body):
        return None
    if expressions.may_be_child(callee, body):
        hint = Hint(is_named, _is_for_both(node, body))
        names = _assigned(node, body)  # those of a maker of tables are new, and mostly one
        is_replaced = not names.isdisjoint(flow.reads(node))
        is_likely = hint.is_for_both or (is_named and (len(names) > 1 or is_replaced))
        return hint if is_likely and root not in defined else None
    function = _global(callee, body)
    function = type(function).forward if isinstance(function, nn.Module) else function
    if not _is_own(function):
        return None
    hint = Hint(is_named, _is_for_both(node, body), is_global=True)
    return hint if judged(hint, function, None)[0] else None


def _global(node: ast.expr, body: Body) -> object:
    match node:
        case ast.Name(id=name) if name not in body.locals:
            return body.function.__globals__.get(name)
        case ast.Attribute(holder, name) if isinstance(found := _global(holder, body), ModuleType):
            return vars(found).get(name)
    return None


def _is_for_both(node: ast.Call, body: Body) -> bool:
    """`q, k = f(q, k, ...)`; or `f(q, ...)`, with an `f(k, ...)` elsewhere."""
    if len(names := _assigned(node, body)) > 1:
        return len(names) == 2 and names <= flow.reads(node)
    return len(_first_arguments(body)[ast.dump(node.func)]) > 1


@functools.lru_cache(maxsize=16)
def _first_arguments(body: Body) -> dict[str, set[str]]:
    """By callee."""
    found = defaultdict[str, set[str]](set)
    for call in (each for each in body.nodes if isinstance(each, ast.Call) and each.args):
        found[ast.dump(call.func)].add(ast.dump(call.args[0]))
    return found


def _assigned(node: ast.Call, body: Body) -> set[str]:
    return flow.rebound(parent) if isinstance(parent := body.parents[node], ast.stmt) else set()


@functools.lru_cache(maxsize=1024)
def judged(hint: Hint, function: Any, owner: type | None) -> tuple[bool, bool]:
    """Whether to probe the function, and whether to report it if it does not fuse."""
    if not _is_own(function):
        return False, False
    reached = _reached(function, owner)
    names = set[str]().union(*map(code.names, reached))
    joins = not _JOINS.isdisjoint(names)
    turns = joins and ("view_as_complex" in names or any(map(code.adds_a_product, reached)))
    is_named = hint.is_named or bool(_NAME.search(function.__qualname__))
    has_tables = any({"cos", "sin"} <= {*each.__code__.co_varnames} for each in reached)
    is_reported = (is_named and hint.is_for_both) or (turns and (is_named or has_tables))
    return joins or is_reported, is_reported


def _is_own(function: Any) -> bool:
    """Whether it is a function, and not torch's but for its decorators."""
    return type(function) is FunctionType and not stock.is_torchs(inspect.unwrap(function))


def _reached(function: Any, owner: type | None, depth: int = 3) -> set[FunctionType]:
    values = [value for _, value in code.named(function)]
    names, classes = code.names(function), map(vars, owner.__mro__ if owner else ())
    values += [own[name] for own in classes for name in names & own.keys()]
    inner = (
        getattr(each, "__func__", None) if type(each) is staticmethod else each for each in values
    )
    own = [each for each in inner if _is_own(each)]
    return {function}.union(*(_reached(each, owner, depth - 1) for each in own if depth))
