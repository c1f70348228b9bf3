"""Stand-ins for a function's tables and lengths, which write down what it does with them.

    cos = cache[: x.shape[1]].unsqueeze(1)      t0 = getitem(a1, slice(None, a0[1], None))
    if cos.shape[-1] != 64: ...                 t1 = unsqueeze(t0, 1)
                                                if (t1.shape[2] != 64): return False

The lines make the same tables at any lengths that pass the tests. Nothing that is allowed here has
an effect, or takes a size or a branch from a tensor's values. Samples on the CPU give the shapes.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from normfuse.accelerate.probe.running import Declined
from normfuse.accelerate.probe.sandbox import SCALARS, Symbol

CASTS = frozenset("to type type_as float half bfloat16 double".split())
# Autocast changes the dtypes of these, and not in the same way on each device.
_TO_FLOAT32, _TO_HALF = {"pow", "exp", "log", "truediv", "reciprocal"}, {"matmul", "einsum"}
_JOINS = ("cat", "concat", "concatenate", "stack", "addcmul")
_OTHER_HALF = {torch.float16: torch.bfloat16, torch.bfloat16: torch.float16}
# A second tensor would give these a size.
_OF_ONE = frozenset(
    "view reshape flatten unflatten squeeze unsqueeze transpose permute movedim expand repeat tile "
    "repeat_interleave chunk split unbind narrow select flip roll contiguous clone detach neg cos "
    "sin conj view_as_real view_as_complex arange rearrange".split()
)
_OF_SEVERAL = frozenset(
    "add sub mul div addcmul cat concat concatenate stack getitem index_select gather "
    "floordiv mod outer polar complex view_as reshape_as expand_as".split()
)
NAMES = CASTS | _TO_FLOAT32 | _TO_HALF | _OF_ONE | _OF_SEVERAL
FUNCTIONS = {getattr(torch, n): n for n in NAMES if callable(getattr(torch, n, None))}
_IN_PLACE = "it changes a tensor in place"
_BY_VALUES = "it takes a size or a branch from a tensor's values"
_MOST_WORK = 1 << 28  # since a function that is no rotary embedding may be given activations
_CPU = torch.device("cpu")


class Recording:
    def __init__(self, device: torch.device, autocast: torch.dtype | None) -> None:
        self.device, self.autocast = device, autocast is not None
        # Autocast refuses to join this type. The function may turn it off, and the lines do not.
        self.unjoinable = autocast and _OTHER_HALF.get(autocast)
        self.samples: dict[str, Any] = {"device": _CPU}  # and the constants
        self._constants: dict[object, str] = {}
        self.parameters: list[str] = []
        self._lines: dict[str, str | None] = {}  # each expression with its variable; None in a test

    @property
    def tables(self) -> int:
        return sum(map(bool, self._lines.values()))

    def parameter(self, sample: object) -> str:
        self.parameters.append(name := f"a{len(self.parameters)}")
        self.samples[name] = sample
        return name

    def value(self, text: str) -> Any:
        return eval(text, self.samples)

    def test(self, text: str) -> bool:
        """Its truth, which the lines then require."""
        answer = bool(self.value(text))
        self._lines[f"not {text}" if answer else text] = None
        return answer

    def apply(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function of torch's or a tensor's method, of tables."""
        others = [each for each in leaves(args[1:], kwargs) if isinstance(each, Table)]
        if name not in NAMES or (name in _OF_ONE and others) or "out" in kwargs:
            raise Declined(f"it uses {name}")
        if name == "arange" and (Table in map(type, args) or not self._is_here(kwargs)):
            raise Declined("it makes a table on another device")
        if any(each.dtype in (torch.bool, torch.uint8) for each in others):
            raise Declined("it uses a mask")
        dtypes = {each.dtype for each in leaves(args, kwargs) if type(each) is Table}
        if name in _JOINS and self.unjoinable in dtypes:
            raise Declined(f"autocast changes its {name}")
        if name in (*_TO_HALF, "outer"):
            if math.prod(t.sample.numel() for t in leaves(args) if type(t) is Table) > _MOST_WORK:
                raise Declined("it multiplies large matrices")
        given = [*map(self.text, args), *(f"{k}={self.text(v)}" for k, v in kwargs.items())]
        result = self.table(f"{self._constant(function, name)}({', '.join(given)})")
        if name in CASTS and _is_inexact(args[0].dtype) and not _is_inexact(result.dtype):
            raise Declined("it rounds a table to integers")
        if self.autocast and name in _TO_HALF | _TO_FLOAT32:
            if name in _TO_HALF or result.dtype.itemsize < 4:
                raise Declined(f"autocast changes its {name}")
        return result

    def _is_here(self, keywords: dict[str, Any]) -> bool:
        return bool((keywords.get("device") or _CPU) == self.device)

    def table(self, text: str) -> Any:
        """A variable for an expression that gives a tensor, or a tuple of them."""
        if not (name := self._lines.get(text)):
            self.samples[name := f"t{len(self._lines)}"] = self.value(text)
            self._lines[text] = name
        if isinstance(sample := self.samples[name], (tuple, list)):
            self.test(f"(len({name}) == {len(sample)})")
            return tuple(self.table(f"{name}[{n}]") for n in range(len(sample)))
        if sample.requires_grad:
            raise Declined("its tables need gradients")
        self.test(f"({name}.ndim == {sample.ndim})")
        return Table(self, name)

    def text(self, value: Any) -> str:
        if isinstance(value, (Table, Number)):
            return value.text
        if type(value) in (tuple, list):
            items = "".join(f"{self.text(each)}, " for each in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is slice:
            if Table in map(type, parts := _parts_of(value)):
                raise Declined(_BY_VALUES)
            return f"slice{self.text(parts)}"
        if type(value) is torch.device and value == self.device:
            return "device"
        if value is ... or value is None or type(value) in (bool, int):
            return f"({value})" if type(value) is int and value < 0 else repr(value)
        if isinstance(value, SCALARS) and type(value) is not torch.device:
            return self._constant(value, "constant")
        raise Declined(f"it gives a {type(value).__name__} to a function of torch's")

    def _constant(self, value: object, name: str) -> str:
        key = type(value), value
        self.samples[self._constants.setdefault(key, f"{name}_{len(self._constants)}")] = value
        return self._constants[key]

    def maker(self, results: Sequence["Table"]) -> Callable[..., Any]:
        """A function of the parameters that makes these tables."""
        lines = [f"return {self.text(tuple(results))}"]
        needed = set(re.findall(r"\w+", lines[0]))
        for text, name in reversed(self._lines.items()):
            if name in needed:
                lines.insert(0, f"{name} = {text}")
                needed.update(re.findall(r"\w+", text))
        return self._defined(lines, self.device)

    def checker(self) -> Callable[..., bool]:
        """A function of samples, which runs every line and says whether they pass the tests."""
        lines = [f"{n} = {t}" if n else f"if {t}: return False" for t, n in self._lines.items()]
        return self._defined([*lines, "return True"], _CPU)

    def _defined(self, lines: list[str], device: torch.device) -> Callable[..., Any]:
        scope = {name: self.samples[name] for name in self._constants.values()}
        scope["device"] = device
        source = "\n    ".join([f"def tables({', '.join(self.parameters)}):", *lines])
        exec(compile(source, "<normfuse tables>", "exec"), scope)
        scope["tables"].source = source
        function: Callable[..., Any] = scope["tables"]
        return function


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _parts_of(index: slice) -> tuple[Any, ...]:
    return index.start, index.stop, index.step


def leaves(*values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in (tuple, list, dict):
            yield from leaves(*(value.values() if type(value) is dict else value))
        else:
            yield value


def pinned(value: Any) -> Any:
    """With plain numbers, which the lines then require."""
    if type(value) in (tuple, list):
        return type(value)(map(pinned, value))
    if type(value) is slice:
        return slice(*pinned(_parts_of(value)))
    return value.pinned() if type(value) is Number else value


class Number(Symbol):
    """A length or an offset, which other calls need not share."""

    def __init__(self, recording: Recording, text: str) -> None:
        self.recording, self.text = recording, text
        self.stands_for = (type(recording.value(text)),)

    def pinned(self) -> Any:
        value = self.recording.value(self.text)
        self.recording.test(f"({self.text} == {self.recording.text(value)})")
        return value

    def __bool__(self) -> bool:
        return self.recording.test(self.text)

    def __neg__(self) -> "Number":
        return Number(self.recording, f"(-{self.text})")


def _of_numbers(template: str, is_test: bool = False) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if type(other) not in (Number, int, float, bool):
            return NotImplemented
        text = template.format(self.text, self.recording.text(other))
        return self.recording.test(text) if is_test else Number(self.recording, text)

    return method


def _of_its_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.pinned(), *others)


for _name, _sign in zip(
    "add sub mul truediv floordiv mod pow".split(), "+ - * / // % **".split(), strict=True
):
    setattr(Number, f"__{_name}__", _of_numbers(f"({{0}} {_sign} {{1}})"))
    setattr(Number, f"__r{_name}__", _of_numbers(f"({{1}} {_sign} {{0}})"))
for _name, _sign in zip("lt le gt ge eq ne".split(), "< <= > >= == !=".split(), strict=True):
    setattr(Number, f"__{_name}__", _of_numbers(f"({{}} {_sign} {{}})", is_test=True))
for _function in (operator.index, int, float, hash, repr, format, abs, round):
    setattr(Number, f"__{_function.__name__}__", _of_its_value(_function))


class Traced(Symbol):
    """What a function can do with any tensor's stand-in."""

    stands_for = (Tensor, torch.nn.Parameter)
    recording: Recording
    sample: Tensor
    shape: tuple[Any, ...]

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "ndim", "dim", "is_floating_point", "is_complex"):
            return getattr(self.sample, name)
        if name in ("device", "is_cuda", "is_cpu"):
            device = self.recording.device
            return device if name == "device" else device.type == name.removeprefix("is_")
        if name in ("real", "imag") and type(self) is Table:
            return self.recording.table(f"{self.text}.{name}.resolve_neg()")
        if name not in NAMES or not hasattr(Tensor, name):
            raise Declined(_IN_PLACE if name.endswith("_") else f"it uses {name}")
        return lambda *args, **kwargs: self._method(name, *args, **kwargs)

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "type_as" or (name == "to" and args and isinstance(args[0], Traced)):
            name, args = "to", (args[0].dtype, *args[1:])
        elif name.endswith("_as"):
            name, args = name.removesuffix("_as"), (args[0].shape,)
        if name in CASTS and {str, int} & {type(each) for each in leaves(args, kwargs)}:
            raise Declined("it moves a tensor to a device that it names")
        dtypes = [each for each in leaves(args, kwargs) if type(each) is torch.dtype]
        if name in CASTS and self.is_complex():
            if name != "to" or not all(each.is_complex for each in dtypes):
                raise Declined("it casts complex numbers")
        return self.recording.apply(name, getattr(Tensor, name), self, *args, **kwargs)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        yield from self.unbind(0)


def _of_tensors(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        return self.recording.apply(name, getattr(operator, name), *operands)

    return method


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def method(*_: object) -> NoReturn:
        raise Declined(reason)

    return method


for _name in "getitem neg add sub mul truediv floordiv mod pow matmul".split():
    setattr(Traced, f"__{_name}__", _of_tensors(_name))
    if _name not in ("getitem", "neg"):
        setattr(Traced, f"__r{_name}__", _of_tensors(_name, is_reflected=True))
        setattr(Traced, f"__i{_name}__", _refusal(_IN_PLACE))
setattr(Traced, "__setitem__", _refusal(_IN_PLACE))  # noqa: B010
for _name in "bool index int float eq ne lt le gt ge contains repr".split():
    setattr(Traced, f"__{_name}__", _refusal(_BY_VALUES))


class Table(Traced):
    """A tensor that does not depend on those that are turned."""

    def __init__(self, recording: Recording, text: str) -> None:
        self.recording, self.text, self.sample = recording, text, recording.samples[text]
        self.shape = tuple(Number(recording, f"{text}.shape[{n}]") for n in range(self.ndim))
