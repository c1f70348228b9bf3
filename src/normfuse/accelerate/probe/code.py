"""What a function's bytecode and names show, with or without its source."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from normfuse.accelerate import foreign
from normfuse.accelerate.probe import stock

# Through these a tensor can be changed without its version counter seeing it.
RAW_ACCESS = frozenset("data numpy data_ptr untyped_storage storage to_dlpack from_dlpack".split())
NO_ACTIVATIONS = ("weight", "bias", "grad")
_SETTERS = ("setattr", "__setattr__", "register_buffer", "register_parameter")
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
        values += [kind.forward for kind in _functions_among(values)]
        for value in (getattr(v, "__func__", v) if type(v) is staticmethod else v for v in values):
            if type(value) is FunctionType and value not in found:
                if value.__globals__ is each.__globals__ or _is_users(stock.home(value)):
                    found.append(value)
    return found


def _functions_among(values: Iterable[object]) -> list[Any]:
    """A user's own autograd Functions."""
    kinds = (each for each in values if isinstance(each, type) and issubclass(each, Function))
    return [kind for kind in kinds if _is_users(kind.__module__)]


def has_own_backward(function: FunctionType) -> bool:
    """Whether it names such a Function, whose backward may expect the tensors that it saved."""
    return "apply" in names(function) and bool(_functions_among(v for _, v in named(function)))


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
    # `weight.data -= x` copies the holder to load from it, and swaps it back up to store.
    steps = [s for s in _instructions(function.__code__) if s.opname not in ("COPY", "DUP_TOP")]
    return any(
        step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_GLOBAL")
        and step.argval in RAW_ACCESS
        and holder.opname not in ("SWAP", "ROT_TWO")
        and holder.argrepr.rpartition(" ")[2] not in NO_ACTIVATIONS
        for holder, step in itertools.pairwise(steps)
    )


def asks_for_classes(function: FunctionType) -> bool:
    """Whether it takes `type(x)` or `x.__class__`, for more than its name or a constant."""
    if {"type", "__class__"}.isdisjoint(names(function)):
        return False
    steps = [step for step in _instructions(function.__code__) if step.opname != "PRECALL"]
    for place, step in enumerate(steps):
        # The step after `__class__`; or after `type`, a variable and the call.
        distance = {("LOAD_ATTR", "__class__"): 1, ("LOAD_GLOBAL", "type"): 3}
        if skipped := distance.get((step.opname, str(step.argval))):
            *before, user = steps[place : place + skipped + 1]
            is_called = skipped == 1 or before[-1].opname.startswith("CALL")
            name = user.argval if user.opname == "LOAD_ATTR" else "__"
            if not is_called or (name.startswith("__") and name != "__name__"):
                return True
    return False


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


def adds_a_product(function: FunctionType) -> bool:
    """Whether it has `... + a * b` or `... - a * b`."""
    signs = {"BINARY_MULTIPLY": "*", "BINARY_ADD": "+", "BINARY_SUBTRACT": "-"}  # before 3.11
    steps = (signs.get(s.opname, s.argrepr) for s in _instructions(function.__code__))
    return not {("*", "+"), ("*", "-")}.isdisjoint(itertools.pairwise(steps))


def keeps_state(function: FunctionType, owner: type) -> bool:
    """Whether it, or a method that it may call, sets an attribute on any path."""
    methods = (each for each in reached(function, owner) if hasattr(owner, each.__name__))
    return any(
        step.opname in ("STORE_ATTR", "DELETE_ATTR") or step.argval in _SETTERS
        for each in methods
        for step in _instructions(each.__code__)
    )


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
