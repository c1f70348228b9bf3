"""Whether a transformers layer ignores its attention's weights, and treats each token on its own.

A copy of the layer runs both ways. The verdict is stored under the layer's classes, code and
settings, so replicas share it and a changed layer is probed anew.
"""

import copy
import functools
import inspect
import re
from collections.abc import Hashable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import foreign, marks, swap
from normfuse.accelerate.attention import Packing
from normfuse.accelerate.integrations import hf_attention
from normfuse.accelerate.probe import running, stock
from normfuse.accelerate.probe.audit import name_of
from normfuse.accelerate.probe.code import named, writes_outside
from normfuse.accelerate.probe.running import Declined, distance, noise
from normfuse.accelerate.probe.sandbox import SCALARS
from normfuse.accelerate.rules import registry
from normfuse.runtime.private.calls import UnobservingMode
from normfuse.runtime.private.modules import registered, unhooked_copy

_MOST_PARAMETERS, _MOST_VERDICTS = 1 << 26, 4096
_LIBRARIES = ("torch", "transformers", "kernels", "peft", "normfuse", "math")
_SETTINGS = {type(None), bool, int, float, str, FunctionType}
_RANDOM = re.compile("rand|bernoulli|dropout|multinomial|^normal$|uniform|poisson|gumbel|rrelu")
_PADDING = ("1111111", "0011111", "1110000", "1010110")

TABLES = "position_embeddings"  # the keyword by which a layer gets its rotary tables

_verdicts: dict[Hashable, str] = {}


def obstacle(layer: nn.Module, kind: str) -> str:
    """Why the layer, as it now is, cannot do this kind of work, or ""."""
    # A layer's number could change how it mixes tokens. Missing weights would be a loud error.
    ignored = "layer_idx" if kind == "attention" else None
    key = (kind, *(_description(module, ignored) for module in layer.modules()))
    if (verdict := _verdicts.get(key)) is None:
        if running.is_capturing():
            return "a CUDA graph is being captured"
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        verdict = _verdicts[key] = running.isolated(lambda: _probe(layer, kind))
    return verdict


def packed_tables(packing: Packing, tables: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(packing.pack(table.expand(*packing.real.shape, -1)) for table in tables)


def _description(module: nn.Module, ignored: str | None) -> Hashable:
    kind, state = marks.true_class(module), vars(module)
    settings = [
        item
        for item in state.items()
        if type(item[1]) in _SETTINGS and item[0] != ignored and item[0] != "_is_replica"
    ]
    if config := state.get("config"):
        settings += [item for item in vars(config).items() if type(item[1]) in _SETTINGS]
    code: list[Any] = []
    for each in _own_classes(kind):
        for function in vars(each).values():
            if type(function) is FunctionType:
                code.append(function)
                if _is_foreign(function):
                    code += [v for _, v in named(function) if type(v) in _SETTINGS]
    return kind, *settings, *code


@functools.lru_cache(maxsize=1024)
def _own_classes(kind: type) -> Sequence[type]:
    return [each for each in kind.__mro__ if each is not nn.Module and issubclass(each, nn.Module)]


@functools.lru_cache(maxsize=4096)
def _is_foreign(function: FunctionType) -> bool:
    """Whether it is a user's code, which is not known to leave the rest of the process alone."""
    library = stock.home(function).partition(".")[0]
    return library not in _LIBRARIES and function.__name__ != "__init__"


def _refuse_effects(function: FunctionType, seen: set[FunctionType]) -> None:
    if function in seen or not _is_foreign(function):
        return
    seen.add(function)
    if writes_outside(function.__code__, function.__code__.co_freevars):
        raise Declined("it changes a variable outside itself")
    for name, value in named(function):
        if isinstance(value, FunctionType):
            _refuse_effects(value, seen)
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _LIBRARIES:
                raise Declined(f"it uses {value.__name__}")
        elif name != foreign.ATTENTION_REGISTRY and not isinstance(value, (*SCALARS, tuple, type)):
            raise Declined(f"it uses {name}, which a trial run might change")


class _NoRandomness(UnobservingMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0]
        if func is F.scaled_dot_product_attention:
            args, kwargs = args[:4], {**kwargs, "dropout_p": 0.0}
        elif _RANDOM.search(name_of(func)):
            raise Declined("it draws random numbers")
        return func(*args, **kwargs)


def _probe(layer: nn.Module, kind: str) -> str:
    """Compare a copy with random weights, run both ways, on left, right and scattered padding."""
    if sum(parameter.numel() for parameter in layer.parameters()) > _MOST_PARAMETERS:
        raise Declined("it is too large to try out")
    twin = _skeleton(layer)
    attention: Any = next(each for each in twin.modules() if hf_attention.uses_registry(each))
    real = torch.tensor([[digit == "1" for digit in row] for row in _PADDING])
    x, packing = noise(*real.shape, attention.config.hidden_size), Packing.of(real)
    mask = x.new_zeros(real.shape).masked_fill(~real, -1e30)
    mask = mask[:, None, None].expand(-1, 1, real.shape[1], -1)
    request = registry.Request(packing if kind == "unpad" else None, mask, dropout=False)
    options = {}
    if TABLES in inspect.signature(twin.forward).parameters and hasattr(attention, "head_dim"):
        options[TABLES] = tuple(noise(2, 1, real.shape[1], attention.head_dim, seed=1))
    with torch.no_grad(), _NoRandomness():
        expected = twin(x, mask, **options)
        if not isinstance(expected, Tensor):
            raise Declined("it returns more than its hidden states")
        swap.apply(attention, "hf_attention", ("attention", "unpad"))
        arguments = (packing.pack(x), None) if kind == "unpad" else (x, mask)
        if kind == "unpad" and options:
            options[TABLES] = packed_tables(packing, options[TABLES])
        got = twin(*arguments, **options, **{registry.KEYWORD: request})
    got = got if kind == "unpad" else packing.pack(got)
    if request.calls != 1 or distance(got, packing.pack(expected)) > 1e-5:
        raise Declined("it mixes tokens other than by plain attention")
    return ""


def _skeleton(module: nn.Module) -> nn.Module:
    """An unhooked float32 copy on the CPU, whose random weights take almost no memory."""
    twin = unhooked_copy(module)
    swap.undo(twin)
    state = vars(twin)
    methods = (
        each for kind in _own_classes(marks.true_class(twin)) for each in vars(kind).values()
    )
    for function in filter(inspect.isfunction, (*methods, *state.values())):
        _refuse_effects(function, set())
    state.update({n: copy.copy(v) for n, v in state.items() if type(v) in (list, dict, set)})
    if state.get("gradient_checkpointing"):
        state["gradient_checkpointing"] = False
    for name, child in registered(module).items():
        registered(twin)[name] = child if child is None else _skeleton(child)
    for name, buffer in module.named_buffers(recurse=False):
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        setattr(twin, name, buffer.to("cpu", dtype, copy=True))
    for seed, (name, value) in enumerate(_parameters(module)):
        shape = foreign.whole_shape(value)
        values = noise(sum(shape) + 1, seed=seed + sum(shape))
        values = values * (shape[-1] ** -0.5 if len(shape) > 1 else 0.5)
        state.pop(name, None)
        setattr(twin, name, nn.Parameter(values.as_strided(shape, (1,) * len(shape)), False))
    return twin


def _parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    """A replica, or a pruned module, holds its weights as plain attributes."""
    plain = [(n, v) for n, v in vars(module).items() if isinstance(v, Tensor)]
    plain = [(name, value) for name, value in plain if value.is_floating_point()]
    return [*module.named_parameters(recurse=False), *plain]
