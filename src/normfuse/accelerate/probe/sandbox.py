"""Runs a function on stand-ins for all that it can reach, and notes what it read.

The function can change nothing and call nothing with an effect, so a probe leaves no trace. It may
read attributes, globals, closures, defaults and its own code.
"""

import builtins
import contextlib
import contextvars
import enum
import functools
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from normfuse.accelerate import foreign, marks
from normfuse.accelerate.probe import code, stock
from normfuse.accelerate.probe.audit import Audit, name_of, refuse_lengths
from normfuse.accelerate.probe.running import Declined, Effectful
from normfuse.runtime.private.modules import attribute

SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)
ABSENT = object()
_BUILTINS = frozenset(
    "abs all any bool callable dict enumerate float int len list max min pow "
    "next reversed round slice sorted str sum tuple zip".split()
)
_CLASSES = (Tensor, Parameter, torch.finfo, torch.autocast, torch.dtype, contextlib.nullcontext)
# A probe runs on another thread than the model does, where these have other values.
_PER_THREAD = (threading.local, contextvars.ContextVar)

Substitute = Callable[[str, Any], Any]


@dataclass(frozen=True, eq=False)
class Read:
    """A place outside the module."""

    how: str  # "attribute", "item", "cell" or "call"
    holder: Any
    name: str

    def value(self) -> Any:
        if self.how == "item":
            return dict.get(self.holder, self.name, ABSENT)
        if self.how == "cell":
            return code.contents(self.holder)
        found = step(self.holder, self.name)
        return found() if self.how == "call" else found


class Symbol:
    """A probe's own stand-in for a tensor or a number."""

    stands_for: tuple[type, ...]  # the classes that the real one may have


def refuse_tensors(path: str, value: object) -> NoReturn:
    raise Declined(f"it reads {path}")


class Sandbox:
    def __init__(self, module: nn.Module, function: Any) -> None:
        self.module, self.function = module, function
        self.paths: dict[str, None] = {}  # of the attributes read, from the module
        self.reads: list[Read] = []
        self._targets: dict[int, tuple[Any, Any]] = {}  # by a stand-in's id: it, and its target
        self._copies: dict[FunctionType, FunctionType] = {}
        self.tuples: dict[int, object] = {}  # by id: those that stand for no list and no size
        self._has_inlined = False  # if so, `super()` may be a child's

    def method(
        self, audit: Audit, substitute: Substitute, replacements: Mapping[Any, Any] | None = None
    ) -> Callable[..., Any]:
        """The function, with a stand-in for the module as its first argument.

        `substitute` is given the path and value of each tensor and child, for a replacement.
        `replacements` holds functions to call in place of others, and globals by name. One for
        `torch.autocast` is also called, with no arguments, for each instance. One for `int` is
        like `substitute`, for the module's integers, on which the verdict then does not rest.
        """
        return functools.partial(self.copy(audit, substitute, replacements), self._self)

    def copy(
        self, audit: Audit, substitute: Substitute, replacements: Mapping[Any, Any] | None = None
    ) -> Any:
        """The same for a function that is no method."""
        self._allowed, self._substitute = audit.allowed, substitute
        self._replacements = {attribute: _any_attribute, **(replacements or {})}
        self._copies, self._self = {}, self._stand_in(self.module, "self", "")
        return self._shown(self.function, "its forward", None)

    def inlined(self, child: nn.Module, path: str) -> Any:
        """A stand-in whose call runs the child's forward here. The caller sees to its hooks."""
        self._has_inlined = True
        forward = self._read("attribute", marks.owner_of_forward(type(child)), "forward")
        stand_in, copy = self._stand_in(child, f"self.{path}", f"{path}."), self._callable(forward)
        type(stand_in).__call__ = copy
        return stand_in

    def _read(self, how: str, holder: object, name: str) -> Any:
        self.reads.append(Read(how, holder, name))
        return self.reads[-1].value()

    def _shown(self, value: object, label: str, path: str | None) -> Any:
        """What the function gets for a value. `path` leads to it from the module, if one does."""
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, (Tensor, nn.Module)):
            return (self._substitute if path else refuse_tensors)(path or label, value)
        if isinstance(value, (tuple, list)):
            return tuple(self._shown(each, label, None) for each in value)
        if type(value) is dict:
            return MappingProxyType({k: self._shown(v, label, None) for k, v in value.items()})
        if (
            isinstance(value, dict)
            and type(value).__module__ == foreign.ACTIVATIONS_MODULE
            and path is None
        ):
            return _Lookup(functools.partial(self._activation, value))
        if path and callable(value) and code.holds_state(value):
            raise Declined(f"it calls {label}")
        if isinstance(value, functools.partial):
            function, args, keywords = self._shown(
                (value.func, value.args, value.keywords), label, None
            )
            return functools.partial(function, *args, **keywords)
        if isinstance(value, (FunctionType, BuiltinFunctionType)):
            return self._callable(value)
        if isinstance(value, MethodType):
            raise Declined(f"it calls {label}")
        if torch.autocast in self._replacements:
            if value is torch.autocast or isinstance(value, torch.autocast):
                autocast = self._replacements[torch.autocast]
                return autocast if value is torch.autocast else autocast()
        if isinstance(value, type):
            if value in _CLASSES or issubclass(value, Exception):
                return value
            if issubclass(value, torch.autograd.Function):
                raise Declined("it has a backward of its own")
        elif isinstance(value, (Collection, *_PER_THREAD)):
            raise Declined(f"it reads {label}, a {type(value).__name__}")
        return self._stand_in(value, label, None if path is None else f"{path}.")

    def _activation(self, table: dict[str, Any], name: str) -> Any:
        """transformers' ACT2FN makes a new module for each lookup."""
        self._read("item", table, name)
        module = table[name]
        forward = self._callable(self._read("attribute", type(module), "forward"))
        return functools.partial(forward, self._stand_in(module, name, None))

    def _callable(self, function: Any) -> Any:
        if function in self._replacements:
            return self._replacements[function]
        home = stock.home(function) or function.__module__ or ""
        native = isinstance(function, BuiltinFunctionType)
        if not native and home not in ("torch.nn.functional", "torch.functional"):
            return self._copy(function)
        if home == "math":
            return _without_lengths(function)
        if home.partition(".")[0] == "torch" and name_of(function) in self._allowed:
            return function
        raise Declined(f"it uses {name_of(function)}")

    def _copy(self, function: FunctionType) -> FunctionType:
        """The same code, with globals, a closure and defaults that are watched."""
        if function in self._copies:
            return self._copies[function]
        body, defaults, keywords = (
            self._read("attribute", function, name)
            for name in ("__code__", "__defaults__", "__kwdefaults__")
        )
        cells = dict(zip(body.co_freevars, function.__closure__ or (), strict=True))
        owner = code.contents(cells["__class__"]) if "__class__" in cells else None
        closure = tuple(CellType() for _ in cells)
        scope = _Lookup(functools.partial(self._global, function.__globals__, owner))
        scope["__builtins__"] = {"__import__": self._import}
        copy = self._copies[function] = FunctionType(body, scope, None, None, closure)
        if code.writes_outside(body, body.co_freevars):
            raise Declined("it changes a variable outside itself")
        if code.catches(body):  # it could catch a refusal, and carry on as if it had done nothing
            raise Declined("it handles exceptions")
        for (name, cell), new in zip(cells.items(), closure, strict=True):
            value = self._read("cell", cell, name)
            new.cell_contents = value if name == "__class__" else self._shown(value, name, None)
        copy.__defaults__ = self._shown(defaults, "a default", None)
        copy.__kwdefaults__ = dict(self._shown(keywords or {}, "a default", None))
        return copy

    def _global(self, scope: dict[str, Any], owner: type | None, name: str) -> Any:
        value = self._read("item", scope, name)
        if name in self._replacements:
            return self._replacements[name]
        if value is not ABSENT:
            return self._shown(value, name, None)
        own = {
            "type": self._type,
            "getattr": _not_of_functions(getattr),
            "hasattr": _not_of_functions(hasattr),
            "isinstance": self._isinstance,
            "super": functools.partial(self._super, owner),
            "range": _without_lengths(range),
        }
        value = own.get(name, getattr(builtins, name, None))
        error = isinstance(value, type) and issubclass(value, Exception)
        if name in own or name in _BUILTINS or error:
            return value
        raise Declined(f"it uses {name}")

    def _import(self, name: str, scope: object, _: object, names: object, level: int) -> Any:
        # A real import could wait for a lock that the caller holds.
        if level or name not in sys.modules:
            raise Declined(f"it imports {name}")
        return self._shown(sys.modules[name if names else name.partition(".")[0]], name, None)

    def _real(self, value: object) -> Any:
        if type(value) is tuple:
            return tuple(map(self._real, value))
        return self._targets.get(id(value), (None, value))[1]

    def _type(self, value: object) -> Any:
        real = self._real(value)
        if issubclass(type(value), Symbol) or (
            type(value) is tuple and id(value) not in self.tuples
        ):
            raise Declined("it depends on the class of a value")
        if real is value:
            return type(value)
        kind = marks.true_class(real) if real is self.module else type(real)
        return self._stand_in(kind, kind.__name__, None)

    def _isinstance(self, value: Any, kinds: object) -> bool:
        kinds = self._real(kinds)
        # A list is shown as a tuple, and a parameter as a tensor.
        alike = {tuple: (tuple, list, torch.Size), Tensor: (Tensor, Parameter)}.get(type(value), ())
        alike = value.stands_for if issubclass(type(value), Symbol) else alike
        answers = {issubclass(each, kinds) for each in alike if id(value) not in self.tuples}
        if len(answers) > 1:
            raise Declined("it depends on the class of a value")
        return answers.pop() if answers else isinstance(self._real(value), kinds)

    def _super(self, owner: object, *given: object) -> Any:
        owner, instance = self._real(given) if given else (owner, self.module)
        if instance is not self.module or self._has_inlined:
            raise Declined("it calls another object's base class")
        parent = super(owner, marks.true_class(self.module))

        def read(_: object, name: str) -> Any:
            value = self._read("attribute", parent, name)
            return MethodType(self._callable(value), self._self)

        return type("Super", (), {"__getattribute__": read})()

    def _stand_in(self, target: object, label: str, prefix: str | None) -> Any:
        """`prefix` starts the paths of its attributes, if it is reached from the module."""

        def read(stand_in: object, name: str) -> Any:
            if name == "__class__":
                return self._type(stand_in)
            kind = marks.true_class(target) if target is self.module else type(target)
            if isinstance(getter := getattr(kind, name, None), property) and getter.fget:
                self._read("attribute", kind, name)
                return self._callable(getter.fget)(stand_in)
            path = None if prefix is None else prefix + name
            if path is None:
                value = self._read("attribute", target, name)
            else:
                self.paths[path], value = None, step(target, name)
            if value is ABSENT:
                raise AttributeError(name)
            if path is not None and type(value) is int and int in self._replacements:
                del self.paths[path]
                return self._replacements[int](path, value)
            if isinstance(value, MethodType) and value.__self__ is target:
                return MethodType(self._callable(value.__func__), stand_in)
            return self._shown(value, f"{label}.{name}", path)

        def refuse(*_: object, **__: object) -> NoReturn:
            raise Declined(Effectful(f"it changes or depends on the state of {label}"))

        refused = "setattr delattr bool eq call enter getitem setitem iter hash repr".split()
        methods = {f"__{name}__": refuse for name in refused}
        stand_in = type("StandIn", (), {"__getattribute__": read, **methods})()
        self._targets[id(stand_in)] = stand_in, target
        return stand_in


class _Lookup(dict[str, Any]):
    """Computes its items. As a function's globals, it is asked for the builtins too."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read

    def __missing__(self, name: str) -> Any:
        return self._read(name)


def _without_lengths(function: Any) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        refuse_lengths(*args)
        return function(*args)

    return checked


def _not_of_functions(lookup: Callable[..., Any]) -> Callable[..., Any]:
    """A function's copy lacks its attributes."""

    def checked(holder: object, *args: Any) -> Any:
        if type(holder) is FunctionType:
            raise Declined("it reads an attribute of a function")
        return lookup(holder, *args)

    return checked


def _any_attribute(holder: object, name: str, default: object = None) -> Any:
    return getattr(holder, name, default)


def step(holder: object, name: str) -> Any:
    return getattr(holder, name, ABSENT)


def signature(value: Any, of_object: Callable[[Any], Any] = type) -> Any:
    """What a probe could tell about a value. An object's attributes have their own signatures."""
    kind = type(value)
    if kind is Parameter or kind is Tensor:
        return value.shape, value.dtype
    if isinstance(value, Tensor):
        return kind, value.shape, value.dtype
    if isinstance(value, SCALARS):
        return kind, value
    if kind is MethodType:
        return (value.__func__,)
    if isinstance(value, (tuple, list)):
        return tuple(signature(each, id) for each in value)
    if kind is dict:
        return signature(list(value.items()))
    if callable(value) and code.holds_state(value):
        return kind
    if isinstance(value, functools.partial):
        return signature((value.func, value.args, value.keywords))
    if isinstance(value, (FunctionType, BuiltinFunctionType, type)) or value is ABSENT:
        return value
    return of_object(value)
