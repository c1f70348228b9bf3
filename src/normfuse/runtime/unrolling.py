"""Functions whose source is written out for an operation's own tensors, as `dataclasses` does.

On one row, looping over the operands in Python would add two fifths to the whole call.
"""

import functools
import linecache
import textwrap
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any


def define(source: str, scope: dict[str, Any]) -> Callable[..., Any]:
    """The one function in `source`, with `scope` for its globals."""
    defined: dict[str, Callable[..., Any]] = {}
    exec(_compiled(source), scope, defined)
    (function,) = defined.values()
    # The interpreter tunes a code object to one set of globals, so each function has its own.
    function.__code__ = function.__code__.replace()
    return function


def listed(names: Iterable[str]) -> str:
    """With a comma after each, so that it is a tuple however many there are."""
    return " ".join(f"{name}," for name in names)


def each(template: str, names: Iterable[str], between: str) -> str:
    return between.join(template.format(name) for name in names)


@functools.cache
def _compiled(source: str) -> CodeType:
    name, source = f"<normfuse {hash(source):x}>", textwrap.dedent(source)
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # for tracebacks
    return compile(source, name, "exec")
