"""What a model's own code could notice: a module's class, or a tensor that is made again."""

import functools
import inspect
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from normfuse.accelerate import foreign, marks
from normfuse.accelerate.probe import code, stock

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_EVERY_CHILD = {"children", "named_children", "modules", "named_modules", "_modules", "getattr"}
_PICKLING = ("__reduce__", "__reduce_ex__")


class _Habits(NamedTuple):
    """Of a forward, with the functions that it calls."""

    names: set[str]
    has_raw_access: bool
    has_own_backward: bool
    askers: list[FunctionType]  # those that take an object's class


@functools.lru_cache(maxsize=1024)
def _habits(kind: type, forward: FunctionType) -> _Habits:
    functions = [] if stock.is_torchs(inspect.unwrap(forward)) else code.reached(forward, kind)
    names = set[str]().union(*map(code.names, functions))
    raw, own = (any(map(test, functions)) for test in (code.has_raw_access, code.has_own_backward))
    return _Habits(names, raw, own, [*filter(code.asks_for_classes, functions)])


def _habits_of(module: nn.Module) -> _Habits:
    return _habits(marks.true_class(module), marks.forward_of(module))


def with_fixed_classes(modules: Collection[nn.Module]) -> dict[nn.Module, str]:
    """Those that must keep their class, each with the reason."""
    found = {}
    for module in modules:
        kind, askers = marks.true_class(module), _habits_of(module).askers
        if any(getattr(kind, name) is not getattr(object, name) for name in _PICKLING):
            found[module] = "it has its own way of pickling, which needs its class to stay"
        if any(map(code.names_its_base_by_its_class, askers)):
            found[module] = "its forward names its base class through its own"
        if classes := {each for asker in askers for each in _classes_named(asker, module)}:
            asked = (each for each in module.modules() if marks.true_class(each) in classes)
            found |= dict.fromkeys(asked, "a forward asks for its exact class")
    return found


def _classes_named(function: FunctionType, module: nn.Module) -> Iterator[type]:
    names, values = code.names(function), [value for _, value in code.named(function)]
    holders: list[Any] = [module, *type(module).__mro__]
    for value in values:  # it grows
        if isinstance(value, ModuleType) and not any(value is each for each in holders):
            holders.append(value)
            values += [vars(value)[name] for name in names & vars(value).keys()]
    values += [vars(each)[name] for each in holders for name in names & vars(each).keys()]
    for value in values:
        items = value if type(value) in (tuple, list, set, frozenset, dict) else [value]
        yield from (
            each for each in items if isinstance(each, type) and issubclass(each, nn.Module)
        )


def with_raw_access(modules: Collection[nn.Module]) -> list[nn.Module]:
    """Those whose code could change a tensor through `.data` or numpy, or see it packed."""
    return [
        module
        for module in modules
        if (habits := _habits_of(module)).has_raw_access
        or (habits.has_own_backward and "in_features" in vars(module))
    ]


def takes_no_recipe(layer: nn.Module) -> bool:
    """Whether a linear layer, or anything in it, could tell that a hook packs what it saves."""
    for module in filter(marks.has_python_forward, layer.modules()):
        habits, is_inner = _habits_of(module), module is not layer
        if habits.has_raw_access or habits.has_own_backward:
            return True
        if is_inner and foreign.has_unknown_hooks(module):
            return True
    return False


def shown_to(module: nn.Module, swapped: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The outermost swapped descendants whose inputs and results the module's code may see."""
    names = _habits_of(module).names

    def below(parent: nn.Module, is_hidden: bool) -> Iterator[nn.Module]:
        for name, child in parent.named_children():
            if (
                not is_hidden
                or name in names
                or isinstance(parent, _CONTAINERS)
                or names & _EVERY_CHILD
            ):
                yield from [child] if child in swapped else []
                yield from below(child, child in swapped)

    return below(module, False)
