"""Norms: torch's own by their forward, and any other leaf module by what it computes."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import formulas, swap
from normfuse.accelerate.formulas import Call, Formula
from normfuse.accelerate.probing import Memo
from normfuse.accelerate.swap import Finding, served
from normfuse.functional import layer_norm, rms_norm
from normfuse.spec import KERNEL_DTYPES
from normfuse.torch_private import any_autocast, attribute

_KINDS = {True: "layer_norm", False: "rms_norm"}
_TORCH = {nn.LayerNorm.forward: True, nn.RMSNorm.forward: False}
_OURS = {modules.LayerNorm.forward: True, modules.RMSNorm.forward: False}
CENTERS: dict[Any, bool] = {**_TORCH, **_OURS}  # by forward: whether the mean is subtracted
_ANY_WIDTH = 24

_formulas = Memo[Formula]()


def _examine_torch(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    forward = swap.original_class(module).forward
    if forward in _OURS:
        return [Finding(_KINDS[_OURS[forward]], False, "it is normfuse's own, and fused already")]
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
    if original.forward.__module__.startswith("torch.nn.") or not _takes_one_tensor(original):
        return [Finding("norm", False, "it takes more than one tensor")] if named else []

    reason = "it is no small module with vectors for parameters"
    for call in _likely_calls(module, tensors):
        found, _ = _formulas.get(module, call, formulas.probe)
        if not isinstance(found, str):
            return [Finding(_KINDS[found.center], True)]
        reason = found
    return [Finding("norm", False, reason)] if named or "Norm" in original.__name__ else []


def _takes_one_tensor(original: Any) -> bool:
    try:
        inspect.signature(original.forward).bind(None, None)
    except TypeError:
        return False
    return True


def _likely_calls(module: nn.Module, tensors: list[Tensor]) -> list[Call]:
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


def _other_norm(module: nn.Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not served(x) or not 1 < (width := x.shape[-1]) <= formulas.WIDEST:
        return NotImplemented
    device, autocast = x.device, None
    if any_autocast() and torch.is_autocast_enabled(device.type):
        autocast = torch.get_autocast_dtype(device.type)
    call = tuple.__new__(Call, (x.dtype, x.ndim, width, device, autocast))  # a third of the time
    formula, attributes = _formulas.get(module, call, formulas.probe)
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


TORCH = swap.Handler(_examine_torch, _torch_norm)
OTHER = swap.Handler(_examine_other, _other_norm)
