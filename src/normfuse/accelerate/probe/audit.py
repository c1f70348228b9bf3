"""Limits a probed forward to operations whose behaviour a few samples can establish.

Samples cannot rule out a clamp, a slice, or a branch on a value or a length, that lies beyond them.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from normfuse.accelerate.probe.running import Declined

CASTS = frozenset(
    "to type type_as float half bfloat16 double tensor result_type "
    "dtype device is_cuda is_cpu is_floating_point ndim dim shape size numel".split()
)
ARITHMETIC = CASTS | frozenset(
    "add sub mul div neg pow square sqrt rsqrt reciprocal multiply divide subtract true_divide "
    "clone ones_like zeros_like".split()
)
AUTOCAST_QUERIES = frozenset(
    "is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype get_autocast_gpu_dtype "
    "get_autocast_cpu_dtype".split()
)
RESHAPES = frozenset("view reshape view_as reshape_as flatten unflatten contiguous".split())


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


class Audit(TorchFunctionMode):
    """Stops a forward before any operation that is not allowed, and notes the others.

    `is_fixed` takes a tensor and a dimension, and says whether every call has that size there.
    """

    def __init__(
        self, allowed: frozenset[str], is_fixed: Callable[[Tensor, int], bool] = lambda *_: False
    ) -> None:
        super().__init__()
        self.allowed, self.names, self.numbers = allowed, set[str](), set[float]()
        self.paused, self._is_fixed = False, is_fixed
        self.operators = 0  # that did arithmetic, in the last run

    def __enter__(self) -> "Audit":
        self.operators = 0
        super().__enter__()
        return self

    def leading_index(self, x: Tensor, index: object) -> Any:
        """The part of an index that may take nothing away."""
        return index

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if name not in self.allowed:
            raise Declined(f"it uses {name}")
        if name == "getitem" and not _only_adds_dimensions(self.leading_index(*args)):
            raise Declined("it takes a part of a tensor")
        if name not in RESHAPES:
            refuse_lengths(*args, *kwargs.values())
        self.names.add(name)
        self.operators += name not in CASTS
        self.numbers.update(v for v in (*args, *kwargs.values()) if type(v) is float)
        result = func(*args, **kwargs)
        if name in ("shape", "size", "numel"):
            x = args[0]
            sizes = tuple(n if self._is_fixed(x, i) else Length(n) for i, n in enumerate(x.shape))
            if name == "numel":
                return Length(result) if Length in map(type, sizes) else result
            return sizes if isinstance(result, tuple) else sizes[(*args[1:], *kwargs.values())[0]]
        return result


def _only_adds_dimensions(index: object) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(p is None or p is ... or (type(p) is slice and p == slice(None)) for p in parts)


class Length:
    """A size that other calls will not share. It may shape a tensor, and decide nothing.

    It is no `int`, because Python reads an int's value without asking it.
    """

    def __init__(self, size: int) -> None:
        self._size = size

    def __index__(self) -> int:
        return self._size

    def __mul__(self, other: Any) -> "Length":
        return Length(self._size * other.__index__())

    def _refuse(self, *_: object) -> NoReturn:
        raise Declined("it depends on the number of rows")

    __rmul__ = __mul__
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = __hash__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __rmod__ = __and__ = _refuse
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __int__ = __float__ = __repr__ = _refuse


def refuse_lengths(*values: object) -> None:
    for value in values:
        if type(value) is Length:
            value._refuse()
        elif type(value) in (tuple, list) and isinstance(value, (tuple, list)):
            refuse_lengths(*value)
