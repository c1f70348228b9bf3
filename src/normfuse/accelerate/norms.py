"""Norms: torch's own by their forward, and any other leaf module by what it computes."""

import functools
import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import formulas, swap
from normfuse.accelerate.formulas import Call, Formula
from normfuse.accelerate.probing import Memo
from normfuse.accelerate.swap import Finding, served
from normfuse.functional import layer_norm, rms_norm
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime.private.calls import any_autocast
from normfuse.runtime.private.modules import attribute

_KINDS = {True: "layer_norm", False: "rms_norm"}
_TORCH = {nn.LayerNorm.forward: True, nn.RMSNorm.forward: False}
_OURS = {modules.LayerNorm.forward: True, modules.RMSNorm.forward: False}
CENTERS: dict[Any, bool] = {**_TORCH, **_OURS}  # by forward: whether the mean is subtracted
_OUR_CHANNELS = (modules.LayerNorm2d.forward, modules.RMSNorm2d.forward)
_ALREADY = "it is normfuse's own, and fused already"
_ANY_WIDTH, _MOST_DIMENSIONS = 24, 6

_formulas = Memo[Formula]()


def _examine_torch(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    forward = swap.original_class(module).forward
    if forward in _OURS:
        return [Finding(_KINDS[_OURS[forward]], False, _ALREADY)]
    return [Finding(_KINDS[_TORCH[forward]], True)] if forward in _TORCH else []


def _torch_norm(module: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or type(x) is not Tensor:
        return NotImplemented
    weight = attribute(module, "weight")
    if isinstance(module, nn.LayerNorm):
        return layer_norm(x, module.normalized_shape, weight, attribute(module, "bias"), module.eps)
    return rms_norm(x, module.normalized_shape, weight, module.eps)


def _examine_other(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    original = swap.original_class(module)
    tensors = [*module.parameters(False), *module.buffers(False)]
    named = bool(re.search("(Layer|RMS|Rms)Norm", original.__name__))
    named |= isinstance(module, (nn.LayerNorm, nn.RMSNorm))
    if next(module.children(), None) is not None:
        return [Finding("norm", False, "it has child modules")] if named and tensors else []
    if original.forward.__module__.startswith("torch.nn.") or not _takes(original, 1):
        return [Finding("norm", False, "it takes more than one tensor")] if named else []

    reason = "it is no small module with vectors for parameters"
    for call in _likely_calls(module, tensors):
        found, _ = _formulas.get(module, call, formulas.probe)
        if not isinstance(found, str):
            return [Finding(_KINDS[found.center], True)]
        reason = found
    return [Finding("norm", False, reason)] if named or "Norm" in original.__name__ else []


def _examine_channels(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    forms = [{"axis": 1, "ndim": ndim} for ndim in (4, 3)]
    return _matching(module, 1, forms, "channel_norm")


def _examine_gated(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    return _matching(module, 2, [{"gate": torch.float32}], "gated_norm")


def _matching(module: nn.Module, count: int, forms: list[Any], kind: str) -> list[Finding]:
    """Whether a leaf with `count` arguments is a norm in one of these forms of call."""
    original, tensors = swap.original_class(module), [*module.parameters(False)]
    if original.forward in _OUR_CHANNELS:
        return [Finding("channel_norm", False, _ALREADY)]
    if (
        not tensors
        or list(module.children())
        or original.forward.__module__.startswith("torch.nn.")
    ):
        return []
    for call, form in itertools.product(_likely_calls(module, tensors), forms):
        call = call._replace(**form, dtype=torch.float32)
        if _takes(original, count):
            if not isinstance(_formulas.get(module, call, formulas.probe)[0], str):
                return [Finding(kind, True)]
    return []


def _takes(original: Any, count: int) -> bool:
    try:
        inspect.signature(original.forward).bind(None, *[None] * count)
    except TypeError:
        return False
    return True


def _likely_calls(module: nn.Module, tensors: Sequence[Tensor]) -> list[Call]:
    if any(nn.parameter.is_lazy(tensor) or tensor.ndim > 1 for tensor in tensors):
        return []
    widths = [tensor.numel() for tensor in tensors]
    if not widths:
        for value in vars(module).values():
            sizes = value if isinstance(value, (tuple, list)) else (value,)
            widths += [size for size in sizes if type(size) is int]
        widths = [_ANY_WIDTH, *widths[:3]]
    dtype = next((t.dtype for t in tensors if t.dtype in KERNEL_DTYPES), torch.float32)
    fitting = [width for width in dict.fromkeys(widths) if 1 < width <= formulas.WIDEST]
    return [Call(dtype, 3, width, torch.device("cpu"), None) for width in fitting]


def _recognised(module: nn.Module, x: Any, axis: int, gate: Any) -> tuple[Formula | str, Any]:
    """The formula for this call, and the attributes that it needs."""
    if not served(x) or not axis < x.ndim <= _MOST_DIMENSIONS:
        return "no kernel takes it", None
    if not 1 < (width := x.shape[axis]) <= formulas.WIDEST:
        return "no kernel takes it", None
    device, autocast = x.device, None
    if any_autocast() and torch.is_autocast_enabled(device.type):
        autocast = torch.get_autocast_dtype(device.type)
    call = (x.dtype, x.ndim, width, device, autocast, axis, gate)
    return _formulas.get(module, tuple.__new__(Call, call), formulas.probe)  # quicker than Call()


def _other_norm(module: nn.Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return NotImplemented
    formula, attributes = _recognised(module, x, -1, None)
    if isinstance(formula, str):
        return NotImplemented
    if x.is_contiguous() or formula.layout == "dense":
        return formula(x, attributes)
    # Elementwise code keeps the order of its input's strides, and its caller may view the result.
    strides = x.stride()
    if formula.layout != "input" or strides[-1] != 1 or 0 in strides:
        return NotImplemented
    order = [*sorted(range(x.ndim - 1), key=lambda dim: -strides[dim]), x.ndim - 1]
    return formula(x.permute(order), attributes).permute([*map(order.index, range(x.ndim))])


def _channel_norm(module: nn.Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return NotImplemented
    formula, attributes = _recognised(module, x, 1, None)
    if isinstance(formula, str) or formula.layout == "unknown":
        return NotImplemented
    rows = x.movedim(1, -1)
    if formula.layout == "dense" or (rows.is_contiguous() and not x.is_contiguous()):
        return formula(rows, attributes).movedim(-1, 1)
    if x.is_contiguous() and formula.rounding == "once":
        return formula.over_channels(x, attributes)
    return NotImplemented


def _gated_norm(
    module: nn.Module, x: Any = None, gate: Any = None, /, *args: Any, **kwargs: Any
) -> Any:
    if gate is None and kwargs.keys() == {_second_parameter(swap.original_class(module))}:
        _, gate = kwargs.popitem()
    if args or kwargs:
        return NotImplemented
    if gate is None:
        return _other_norm(module, x)
    if not (served(gate) and served(x) and (gate.shape, gate.device) == (x.shape, x.device)):
        return NotImplemented
    formula, attributes = _recognised(module, x, -1, gate.dtype)
    # Elementwise code would keep the order of permuted dimensions.
    if isinstance(formula, str) or not (_in_order(x) and _in_order(gate)):
        return NotImplemented
    return formula.gated(x, gate, attributes)


def _in_order(tensor: Tensor) -> bool:
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


@functools.cache
def _second_parameter(original: Any) -> str | None:
    return [*inspect.signature(original.forward).parameters, None, None, None][2]


TORCH = swap.Handler(_examine_torch, _torch_norm)
OTHER = swap.Handler(_examine_other, _other_norm)
CHANNELS = swap.Handler(_examine_channels, _channel_norm)
GATED = swap.Handler(_examine_gated, _gated_norm)
