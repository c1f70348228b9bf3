"""transformers' attention modules, which look their attention function up in a registry.

The module's own forward runs, so its projections, rotary embeddings and caches stay its own. Only
what it finds in the registry differs, and for this module alone: the registry is not changed.
"""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import attention, probing, swap
from normfuse.accelerate.probing import ARITHMETIC, Audit, distance, noise
from normfuse.accelerate.swap import Finding, served
from normfuse.runtime.private.calls import UnobservingMode

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_EAGER_PARAMETERS = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout"}
_EAGER_OPERATIONS = ARITHMETIC | {"matmul", "transpose", "softmax", "dropout", "contiguous"}
KEYWORD = "normfuse_errand"


@dataclass
class Errand:
    """From a layer to the attention inside it, by KEYWORD: nobody will look at the weights."""

    packing: attention.Packing | None = None  # how the tokens were packed, if they were
    keywords: frozenset[str] = frozenset()  # that the layer was given
    calls: int = 0  # of the attention function


def uses_registry(module: nn.Module) -> bool:
    forward = inspect.unwrap(swap.original_class(module).forward)
    return _REGISTRY in getattr(getattr(forward, "__code__", None), "co_names", ())


def implementation(module: nn.Module) -> str | None:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) or "eager"


def obstacle(module: nn.Module) -> str | None:
    """Why this module's attention function cannot be replaced, if it cannot."""
    original = swap.original_class(module)
    if _rerouted(original.forward) is None:
        return "this version of transformers looks its attention function up in another way"
    name = implementation(module)
    if name != "eager":
        return None if name == "sdpa" else f"it runs {name}, which is left alone"
    eager = inspect.unwrap(original.forward).__globals__.get("eager_attention_forward")
    return None if _is_standard(eager) else "its eager attention is not the standard one"


def _examine(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    if not uses_registry(module):
        named = type(module).__module__.startswith("transformers.")
        named &= type(module).__name__.endswith("Attention")
        if named and any(isinstance(child, nn.Linear) for child in module.children()):
            return [Finding("attention", False, "it does not use transformers' registry")]
        return []
    if reason := obstacle(module):
        return [Finding("attention", False, reason)]
    settings = [v for name, v in vars(module).items() if "drop" in name and type(v) is float]
    settings += [child.p for child in module.children() if isinstance(child, nn.Dropout)]
    if implementation(module) == "eager":
        return [Finding("attention", True, "it stays eager where its weights may be looked at")]
    if not any(settings):
        return [Finding("attention", False, "stock is the fastest: it runs SDPA, with no dropout")]
    return [Finding("attention", True, "stock SDPA is the fastest, except for dropout on the CPU")]


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if KEYWORD not in kwargs and not (module.training and "attention" in swap.kinds_of(module)):
        return NotImplemented
    forward = _rerouted(swap.original_class(module).forward)
    return NotImplemented if forward is None else forward(module, *args, **kwargs)


def _attend(
    name: str | None,
    stock: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    errand = kwargs.pop(KEYWORD, None)
    mask, p, scale = attention_mask, kwargs.get("dropout", 0.0), kwargs.get("scaling")
    standard = name == "sdpa" or (name in ("eager", None) and _is_standard(stock))
    standard = standard and not args and all(map(served, (query, key, value)))
    if errand is not None and errand.packing is not None:
        given = {keyword for keyword, setting in kwargs.items() if setting is not None}
        if standard and mask is None and given <= {"dropout", "scaling", *errand.keywords}:
            errand.calls += 1
            return errand.packing.attend(query, key, value, p, scale), None
    elif standard and "attention" in swap.kinds_of(module):
        if name == "sdpa":
            if attention.drops_slowly(query, p):
                with _OurDropout():
                    return stock(module, query, key, value, mask, **kwargs)
        elif mask is None or (served(mask) and mask.dtype == query.dtype):
            p = p if module.training else 0.0
            if errand is not None:
                errand.calls += 1
                result = attention.attend(query, key, value, mask, p, scale=scale)
                return result.transpose(1, 2).contiguous(), None
            if attention.drops_slowly(query, p) and query.dtype == torch.float32:
                result, weights = attention.with_weights(query, key, value, mask, p, scale)
                return result.transpose(1, 2).contiguous(), weights
    return stock(module, query, key, value, mask, *args, **kwargs)


class _OurDropout(UnobservingMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        function = attention.attend if func is F.scaled_dot_product_attention else func
        return function(*args, **(kwargs or {}))


class _Registry(NamedTuple):
    real: Any

    def get_interface(self, name: str | None, default: Any) -> Any:
        return functools.partial(_attend, name, self.real.get_interface(name, default))


@functools.cache
def _rerouted(function: Any) -> Any:
    """A copy of a forward, decorators and all, that finds `_attend`. None if there can be none."""
    scope, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        copy = _rerouted(inner)
        places = [cell == types.CellType(inner) for cell in cells]
        if copy is None or not any(places):
            return None
        cells = [types.CellType(copy) if at else c for c, at in zip(cells, places, strict=True)]
    else:
        names = [instruction.argval for instruction in dis.get_instructions(function)]
        uses = {names[index + 1] for index, name in enumerate(names) if name == _REGISTRY}
        if uses != {"get_interface"}:
            return None
        scope = {**scope, _REGISTRY: _Registry(scope[_REGISTRY])}
    twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@functools.cache
def _is_standard(eager: Any) -> bool:
    """Whether an eager function is dropout(softmax(q k * scaling + mask)) v, and nothing else."""

    def probe() -> bool:
        if set(inspect.signature(eager).parameters) != {*_EAGER_PARAMETERS, "kwargs"}:
            return False
        if any("kwargs" in step.argrepr for step in dis.get_instructions(eager)):
            return False
        q, k, v = noise(3, 2, 3, 5, 8).unbind()
        mask, module = noise(2, 1, 5, 5, seed=1), types.SimpleNamespace(training=False)
        with Audit(_EAGER_OPERATIONS):
            result, _ = eager(module, q, k, v, mask, scaling=0.3, dropout=0.5)
        expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)
        return distance(result, expected.transpose(1, 2)) < 1e-5

    return probing.isolated(probe) is True


HANDLER = swap.Handler(_examine, _forward)
