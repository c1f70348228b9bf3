"""Finding out what a module's forward does, by running it on a stand-in for the module.

Nothing that a probe learns is trusted beyond what it saw: the finding is stored under the value of
every attribute that the forward read, and any other value is probed anew.
"""

import contextlib
import enum
import functools
import math
import random
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from normfuse.accelerate import swap
from normfuse.backends import use_backend
from normfuse.runtime.private.modules import attribute

Found = TypeVar("Found")

_ABSENT = "<no such attribute>"
_SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum, type)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_MOST_FINDINGS = 4096


class Declined(BaseException):
    """Why a module is left alone. A forward's own `except Exception` must not swallow it."""


def isolated(probe: Callable[[], Found]) -> Found | str:
    """The probe's finding, or why there is none.

    It runs in a new thread, and so outside the caller's autocast, no_grad, modes and hooks.
    """

    def run() -> Found | str:
        state = random.getstate()
        try:
            with use_backend("reference"):
                found: Found | str = probe()
        except Declined as reason:
            found = str(reason)
        except Exception as error:  # a forward may need anything
            found = f"probing it raised {type(error).__name__}: {error}".splitlines()[0][:120]
        if random.getstate() != state:
            random.setstate(state)
            return "it draws random numbers"
        return found

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Normal values that leave torch's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def distance(got: Tensor, expected: Tensor) -> float:
    """Relative L2 error, which is infinite for another shape or dtype or for NaN."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return math.inf
    got, expected = got.detach().double(), expected.detach().double()
    error, size = float((got - expected).norm()), float(expected.norm())
    return 0.0 if error == 0 else error / size if size > 0 and math.isfinite(error) else math.inf


class Spy:
    """Stands in for a module: notes what its forward reads, and lets it change nothing.

    `substitute` is given the path and value of each tensor and child module, for a replacement.
    """

    def __init__(self, module: nn.Module, substitute: Callable[[str, Any], Any]) -> None:
        self.paths: dict[str, None] = {}
        self._module, self._substitute = module, substitute
        self._self = self._stand_in(module, "")

    def forward(self, *args: object) -> Any:
        return swap.original_class(self._module).forward(self._self, *args)

    def _stand_in(self, target: object, prefix: str) -> Any:
        def read(stand_in: object, name: str) -> Any:
            if name == "__class__":  # which `super()` and `isinstance` accept
                return swap.original_class(target) if target is self._module else type(target)
            self.paths[prefix + name] = None
            value = getattr(target, name)
            if isinstance(value, types.MethodType) and value.__self__ is target:
                return types.MethodType(value.__func__, stand_in)
            if isinstance(value, (Tensor, nn.Module)):
                return self._substitute(prefix + name, value)
            if isinstance(value, (tuple, list)) and all(isinstance(v, _SCALARS) for v in value):
                return tuple(value)
            if isinstance(value, _SCALARS + _FUNCTIONS):
                return value
            if isinstance(value, Collection):
                raise Declined(f"it reads {prefix}{name}, a {type(value).__name__}")
            return self._stand_in(value, f"{prefix}{name}.")

        def refuse(*_: object) -> NoReturn:
            raise Declined(f"it changes or depends on the state of {prefix[:-1] or 'the module'}")

        methods = dict.fromkeys(("__setattr__", "__delattr__", "__bool__", "__eq__"), refuse)
        return type("StandIn", (), {"__getattribute__": read, **methods})()


class Memo(Generic[Found]):
    """Findings by class, call, and what the forward read. No probe runs a child module."""

    def __init__(self) -> None:
        self._classes: dict[type, dict[tuple[str, ...], dict[Hashable, Found | str]]] = {}

    def get(
        self,
        module: nn.Module,
        call: Hashable,
        probe: Callable[[Any, Any, list[Spy]], Found],
    ) -> tuple[Found | str, dict[str, Any]]:
        """The finding, and the present value of each attribute that it rests on.

        `probe` takes the module, the call, and a list to put its spy in.
        """
        tables = self._classes.get(kind := swap.original_class(module))
        for paths, table in tables.items() if tables else ():
            key, values = self._look(module, call, paths)
            if (found := table.get(key)) is not None:
                return found, values
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured", {}

        spies: list[Spy] = []
        found = isolated(lambda: probe(module, call, spies))
        key, values = self._look(module, call, {p: None for spy in spies for p in spy.paths})
        tables = dict(tables or {})  # other threads may be reading it
        if len(table := tables.setdefault(tuple(values), {})) >= _MOST_FINDINGS:
            table.clear()
        table[key] = found
        self._classes[kind] = tables
        return found, values

    def _look(
        self, module: nn.Module, call: Hashable, paths: Iterable[str]
    ) -> tuple[Hashable, dict[str, Any]]:
        key: list[Hashable] = [call]
        values: dict[str, Any] = {}
        for path in paths:
            if "." in path:
                value: Any = functools.reduce(_step, path.split("."), module)
            else:
                value = attribute(module, path, _ABSENT)
            values[path] = value
            key.append(value if type(value) is float else self._signature(value))
        return tuple(key), values

    def _signature(self, value: Any) -> Any:
        kind = type(value)
        if kind is Parameter or kind is Tensor:
            return value.shape, value.dtype
        if isinstance(value, nn.Module):
            return nn.Module
        if isinstance(value, Tensor):
            return kind, value.shape, value.dtype
        if kind is bool or kind is int:
            return kind, value
        if kind is types.MethodType:
            return (value.__func__,)
        if isinstance(value, (tuple, list)):
            return tuple(map(self._signature, value))
        if kind is functools.partial:
            return value.func, self._signature([*value.args, *value.keywords.items()])
        return value if isinstance(value, _SCALARS + _FUNCTIONS) else kind


def _step(at: object, name: str) -> Any:
    return getattr(at, name, _ABSENT)


def name_of(function: Any) -> str:
    """One name for a torch function, its method, its operators and its in-place form."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        return str(function.__self__.__name__)
    name = name.strip("_")
    for operator in ("add", "sub", "mul", "pow", "div", "truediv"):
        if name in (operator, f"r{operator}", f"i{operator}"):
            return operator.removeprefix("true")
    return name


ARITHMETIC = frozenset(
    "add sub mul div neg pow square sqrt rsqrt reciprocal multiply divide subtract true_divide "
    "to type type_as float half bfloat16 double clone tensor ones_like zeros_like result_type "
    "dtype device is_cuda is_cpu is_floating_point ndim dim shape size numel".split()
)


class Audit(TorchFunctionMode):
    """Stops a forward before any operation that is not allowed, and notes the others.

    Samples cannot rule out a clamp, or a branch on a value or a length, that lies beyond them.
    """

    def __init__(self, allowed: frozenset[str], axis: int = -1) -> None:
        super().__init__()
        self._axis = axis  # the dimension whose size is the same in every call
        self.allowed, self.names, self.numbers = allowed, set[str](), set[float]()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name not in self.allowed:
            raise Declined(f"it uses {name}")
        self.names.add(name)
        self.numbers.update(v for v in (*args, *kwargs.values()) if type(v) is float)
        result = func(*args, **kwargs)
        if name in ("shape", "size", "numel") and args[0].ndim > 1:
            axis = self._axis % args[0].ndim
            if isinstance(result, tuple):
                return torch.Size(n if i == axis else _Length(n) for i, n in enumerate(result))
            dims = [dim % args[0].ndim for dim in (*args[1:], *kwargs.values())]
            return result if dims == [axis] else _Length(result)
        return result


class _Length(int):
    """A size that other calls will not share. It may shape a tensor, and decide nothing."""

    def __mul__(self, other: int) -> "_Length":
        return _Length(int.__mul__(self, other))

    def _refuse(self, *_: object) -> NoReturn:
        raise Declined("it depends on the number of rows")

    __rmul__ = __mul__
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = __hash__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __rmod__ = __and__ = _refuse
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __pow__ = __float__ = _refuse


@contextlib.contextmanager
def unchanged(*tensors: Tensor) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    yield
    if not all(map(torch.equal, tensors, before)):
        raise Declined("it overwrites its input")


def gradients(output: Tensor, inputs: list[Tensor], incoming: Tensor) -> tuple[Tensor, ...]:
    """By autograd's own formulas: a hand-written backward could do anything to other gradients."""
    nodes = [output.grad_fn]
    for node in nodes:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Declined("it has a backward of its own")
        nodes.extend({n: 0 for n, _ in getattr(node, "next_functions", ()) if n not in nodes})
    # Through a scalar: given `grad_outputs`, autograd first spends a second importing sympy.
    return torch.autograd.grad((output * incoming).sum(), inputs, materialize_grads=True)
