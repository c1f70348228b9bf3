"""What a function's bytecode and names show, with or without its source."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from normfuse.accelerate import foreign
from normfuse.accelerate.probe import stock

# Through these a tensor can be changed without its version counter seeing it.
RAW_ACCESS = frozenset("data numpy data_ptr untyped_storage storage to_dlpack from_dlpack".split())
NO_ACTIVATIONS = ("weight", "bias", "grad")
_OTHERS = sys.stdlib_module_names | {"normfuse", "numpy"}


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names(function: FunctionType) -> set[str]:
    return {name for code in nested(function.__code__) for name in code.co_names}


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable is not bound yet
        return None


def named(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals and free variables that a function mentions."""
    scope, cells = function.__globals__, function.__closure__ or ()
    yield from ((name, scope[name]) for name in names(function) if name in scope)
    yield from zip(function.__code__.co_freevars, map(contents, cells), strict=True)


def reached(function: object, owner: type | None = None) -> list[FunctionType]:
    """The function, and the methods and a user's own functions that it may call."""
    found = [each for each in {function, inspect.unwrap(function)} if type(each) is FunctionType]  # type: ignore[arg-type]
    for each in found:
        values, own = [value for _, value in named(each)], names(each)
        holders = [m for m in values if isinstance(m, ModuleType) and _is_users(m.__name__)]
        holders += owner.__mro__ if owner else ()  # type: ignore[arg-type]
        values += [vars(holder)[name] for holder in holders for name in own & vars(holder).keys()]
        for value in (getattr(v, "__func__", v) if type(v) is staticmethod else v for v in values):
            if type(value) is FunctionType and value not in found:
                if value.__globals__ is each.__globals__ or _is_users(stock.home(value)):
                    found.append(value)
    return found


def _is_users(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return not (foreign.is_library(package) or package in _OTHERS)


@functools.lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for each in nested(code) for step in dis.get_instructions(each)]


def has_raw_access(function: FunctionType) -> bool:
    """Whether it names `.data` or the like, other than of a parameter."""
    if RAW_ACCESS.isdisjoint(names(function)):
        return False
    pairs = itertools.pairwise(_instructions(function.__code__))
    return any(
        step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_GLOBAL")
        and step.argval in RAW_ACCESS
        and holder.argval not in NO_ACTIVATIONS
        for holder, step in pairs
    )


def asks_for_classes(function: FunctionType) -> bool:
    """Whether it takes `type(x)` or `x.__class__`."""
    if {"type", "__class__"}.isdisjoint(names(function)):
        return False
    asked = (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__"))
    return any((step.opname, step.argval) in asked for step in _instructions(function.__code__))


def names_its_base_by_its_class(function: FunctionType) -> bool:
    """Whether it has `super(type(self), self)`, which in a subclass would name the class itself."""
    loads = [
        step.argval for step in _instructions(function.__code__) if step.opname.startswith("LOAD")
    ]
    return any(
        name == "super"
        and (loads[n + 1 : n + 2] == ["type"] or loads[n + 2 : n + 3] == ["__class__"])
        for n, name in enumerate(loads)
    )


def adds(function: FunctionType) -> bool:
    steps = _instructions(function.__code__)
    return any(step.opname == "BINARY_ADD" or step.argrepr == "+" for step in steps)


def catches(code: CodeType) -> bool:
    """Whether it has an `except` or a `finally`. Each `with` has a handler too."""
    steps = [step.opname for step in _instructions(code)]
    handlers = steps.count("PUSH_EXC_INFO")
    return "SETUP_FINALLY" in steps or handlers > steps.count("WITH_EXCEPT_START")


def writes_outside(code: CodeType, free: Collection[str]) -> bool:
    """Whether the code, or a function inside it, assigns a global or one of these variables."""
    for step in _instructions(code):
        action, _, scope = step.opname.partition("_")
        if action in ("STORE", "DELETE"):
            if scope == "GLOBAL" or (scope == "DEREF" and step.argval in free):
                return True
    return False


def holds_state(function: object, depth: int = 3) -> bool:
    """Whether a function holds a module or a tensor, which a cache must not keep alive."""
    if isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    elif type(function) is FunctionType:
        held = [*map(contents, function.__closure__ or ()), *(function.__defaults__ or ())]
    else:
        return isinstance(getattr(function, "__self__", function), (nn.Module, Tensor))
    return depth > 0 and any(holds_state(each, depth - 1) for each in held)
