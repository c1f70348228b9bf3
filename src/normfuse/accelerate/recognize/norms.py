"""Norms: torch's own by their forward, and any other leaf module by what it computes."""

import functools
import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import swap
from normfuse.accelerate.plan import devices, overwritten
from normfuse.accelerate.probe import stock
from normfuse.accelerate.probe.spying import Memo
from normfuse.accelerate.recognize import formulas, roles
from normfuse.accelerate.recognize.formulas import Call, Formula
from normfuse.accelerate.swap import Finding, Place, served
from normfuse.functional import layer_norm, rms_norm
from normfuse.ops import checks
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime.private.modules import attribute, is_leaf
from normfuse.runtime.watchers import PLAIN

ALREADY = "it is normfuse's own"
_KINDS = {True: "layer_norm", False: "rms_norm"}
# By forward: whether the mean is subtracted.
_TORCH = {stock.forward(nn.LayerNorm): True, stock.forward(nn.RMSNorm): False}
_OURS = {modules.LayerNorm.forward: True, modules.RMSNorm.forward: False}
_OUR_CHANNELS = (modules.LayerNorm2d.forward, modules.RMSNorm2d.forward)
_LAYER_NORM, _RMS_NORM = stock.function("layer_norm"), stock.function("rms_norm")
_ANY_WIDTH, _MOST_DIMENSIONS = 24, 6

_formulas = Memo[Formula]()


def _formula(module: nn.Module, call: Call) -> tuple[Formula | str, Any]:
    return _formulas.get(module, swap.original_class(module).forward, call, formulas.probe)


def _torch_centers(module: nn.Module) -> bool | None:
    """None unless the module runs torch's own code for a norm, with no patch."""
    if F.layer_norm is not _LAYER_NORM or F.rms_norm is not _RMS_NORM:
        return None
    return _TORCH.get(swap.original_class(module).forward)


def _examine_torch(module: nn.Module, place: Place | None = None) -> list[Finding]:
    forward = swap.original_class(module).forward
    if forward in _OURS:
        return [Finding(_KINDS[_OURS[forward]], False, ALREADY)]
    if (center := _torch_centers(module)) is not None:
        return [Finding(_KINDS[center], True)]
    if forward in _TORCH or swap.handler_of(module) == "torch_norm":
        return [Finding("norm", False, "torch's code for it has been patched")]
    return []


def _torch_norm(module: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or type(x) is not Tensor or (center := _torch_centers(module)) is None:
        return NotImplemented
    weight, bias = attribute(module, "weight"), attribute(module, "bias") if center else None
    if not (devices.has_kernels(x) and _is_readable(weight) and _is_readable(bias) and x.numel()):
        return NotImplemented
    x = overwritten.safe_to_save(x)
    if center:
        return layer_norm(x, module.normalized_shape, weight, bias, module.eps)
    return rms_norm(x, module.normalized_shape, weight, module.eps)


def _examine_other(module: nn.Module, place: Place | None = None) -> list[Finding]:
    original = swap.original_class(module)
    tensors = [*module.parameters(False), *module.buffers(False)]
    named = bool(re.search("(Layer|RMS|Rms)Norm", original.__name__))
    named |= isinstance(module, (nn.LayerNorm, nn.RMSNorm))
    if not is_leaf(module):
        return [Finding("norm", False, "it has child modules")] if named and tensors else []
    if stock.is_torchs(original.forward):
        return [Finding("norm", False, "its forward has a decorator of torch's")] if named else []
    if not _takes(original, 1):
        return [Finding("norm", False, "it takes more than one tensor")] if named else []

    reason = "it is no small module with vectors for parameters"
    for call in _likely_calls(module, tensors):
        found, _ = _formula(module, call)
        if not isinstance(found, str):
            return [Finding(_KINDS[found.center], not found.ours, ALREADY * found.ours)]
        reason = found
    if stock.home(original.forward).startswith("normfuse."):  # a sharded one
        return [Finding("norm", False, ALREADY)]
    named |= bool(re.search("Norm(?!alize)", original.__name__))
    return [Finding("norm", False, reason)] if named else []


def takes_sums(module: object) -> bool:
    """Whether `form_of` is likely to accept the module, once it has no hooks."""
    if not isinstance(module, nn.Module) or not is_leaf(module):
        return False
    if found := _examine_torch(module):
        return found[0].kind in _KINDS.values() and len(attribute(module, "normalized_shape")) == 1
    return any(each.kind in _KINDS.values() for each in _examine_other(module))


def is_norm(module: nn.Module) -> bool:
    """Whether it is a norm that can be swapped."""
    if not is_leaf(module):
        return False
    examiners = (_examine_torch, _examine_other, _examine_gated, _examine_channels)
    return any(found.fusable for examine in examiners for found in examine(module))


def is_known(module: nn.Module) -> bool:
    """Whether it has been taken for a norm already. This is quick, and probes nothing."""
    forward = swap.original_class(module).forward
    return forward in _TORCH or forward in _OURS or "norm" in (swap.handler_of(module) or "")


class Form(NamedTuple):
    """What a norm over the last dimension computes, for a kernel that does more around it."""

    center: bool
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None
    weight_offset: float
    round_before_weight: bool
    out_dtype: torch.dtype
    save_output: bool
    layout: str  # of stock's result, as in Formula

    def arguments(self) -> dict[str, Any]:
        """The keywords that the add norms and the rotary norms share."""
        names = ("weight", "eps", "weight_offset", "round_before_weight", *["bias"] * self.center)
        return {name: getattr(self, name) for name in names}


def form_of(
    norm: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Form | None:
    """The module's form for an input of this sort, if it is a norm that need not be called."""
    if not isinstance(norm, nn.Module) or not is_leaf(norm) or not roles.is_plain(norm):
        return None
    forward, width = swap.original_class(norm).forward, shape[-1]
    if (center := _OURS.get(forward, _torch_centers(norm))) is not None:
        if tuple(attribute(norm, "normalized_shape")) != (width,):
            return None
        weight, bias = attribute(norm, "weight"), attribute(norm, "bias") if center else None
        form = Form(
            center, weight, bias, attribute(norm, "eps"), 0.0, False,
            checks.torch_out_dtype(center, dtype, device),
            forward in _OURS and attribute(norm, "save_output"), "dense" if center else "unknown",
        )  # fmt: skip
    else:
        if stock.is_torchs(forward) or not _fits_a_probe(len(shape), width):
            return None
        call = Call(dtype, len(shape), width, device, swap.autocast_dtype(device))
        formula, attributes = _formula(norm, call)
        if isinstance(formula, str) or formula.rounding not in ("once", "normalized"):
            return None
        form = Form(
            formula.center, attributes.get(formula.weight), attributes.get(formula.bias),
            formula.eps, formula.offset, formula.rounding == "normalized", formula.out_dtype,
            formula.save_output, formula.layout,
        )  # fmt: skip
    return form if parameters_fit(form.weight, form.bias, width, device) else None


def parameters_fit(weight: Any, bias: Any, width: int, device: torch.device) -> bool:
    """Whether a kernel can read each of the two that is there."""
    for each in (weight, bias):
        if each is not None and not (
            _is_readable(each) and (each.shape, each.device) == ((width,), device)
        ):
            return False
    return True


def _is_readable(parameter: Any) -> bool:
    return parameter is None or (type(parameter) in PLAIN and parameter.dtype in KERNEL_DTYPES)


def _fits_a_probe(ndim: int, width: int) -> bool:
    return ndim <= _MOST_DIMENSIONS and 1 < width <= formulas.WIDEST


def _examine_channels(module: nn.Module, place: Place | None = None) -> list[Finding]:
    forms = [{"axis": 1, "ndim": ndim} for ndim in (4, 3)]
    return _matching(module, 1, forms, "channel_norm")


def _examine_gated(module: nn.Module, place: Place | None = None) -> list[Finding]:
    return _matching(module, 2, [{"gate": torch.float32}], "gated_norm")


def _matching(module: nn.Module, count: int, forms: list[Any], kind: str) -> list[Finding]:
    """Whether a leaf with `count` arguments is a norm in one of these forms of call."""
    original, tensors = swap.original_class(module), [*module.parameters(False)]
    if original.forward in _OUR_CHANNELS:
        return [Finding("channel_norm", False, ALREADY)]
    if not tensors or not is_leaf(module) or stock.is_torchs(original.forward):
        return []
    for likely, form in itertools.product(_likely_calls(module, tensors), forms):
        call = likely._replace(**form)
        if _takes(original, count):
            if not isinstance(_formula(module, call)[0], str):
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
    # ZeRO-3 empties a parameter, and notes its size.
    widths = [getattr(tensor, "ds_numel", tensor.numel()) for tensor in tensors]
    if not any(widths):
        widths = []
        for value in vars(module).values():
            sizes = value if isinstance(value, (tuple, list)) else (value,)
            widths += [size for size in sizes if type(size) is int]
        widths = [_ANY_WIDTH, *widths[:3]]
    dtype = next((t.dtype for t in tensors if t.dtype in KERNEL_DTYPES), torch.float32)
    fitting = [width for width in dict.fromkeys(widths) if 1 < width <= formulas.WIDEST]
    return [Call(dtype, 3, width, torch.device("cpu"), None) for width in fitting]


def _recognised(module: nn.Module, x: Any, axis: int, gate: Any) -> tuple[Formula | str, Any]:
    """The formula for this call, and the attributes that it needs."""
    if not served(x) or axis >= (ndim := x.ndim) or not _fits_a_probe(ndim, width := x.shape[axis]):
        return "no kernel takes it", None
    call = (x.dtype, ndim, width, device := x.device, swap.autocast_dtype(device), axis, gate)
    return _formula(module, tuple.__new__(Call, call))  # quicker than Call()


def _other_norm(module: nn.Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return NotImplemented
    formula, attributes = _recognised(module, x, -1, None)
    if isinstance(formula, str) or formula.ours:
        return NotImplemented
    x = overwritten.safe_to_save(x)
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
    x = overwritten.safe_to_save(x)
    rows = x.movedim(1, -1)
    if formula.layout == "dense" or (rows.is_contiguous() and not x.is_contiguous()):
        return formula(rows, attributes).movedim(-1, 1)
    if x.is_contiguous() and formula.rounding == "once":
        return formula.over_channels(x, attributes)
    return NotImplemented


def _gated_norm(
    module: nn.Module, x: Any = None, gate: Any = None, /, *args: Any, **kwargs: Any
) -> Any:
    if gate is None and kwargs.keys() == {_second_parameter(swap.original_class(module).forward)}:
        _, gate = kwargs.popitem()
    if args or kwargs:
        return NotImplemented
    if gate is None:
        return _other_norm(module, x)
    if not (served(gate) and served(x) and (gate.shape, gate.device) == (x.shape, x.device)):
        return NotImplemented
    formula, attributes = _recognised(module, x, -1, gate.dtype)
    # Elementwise code would keep the order of permuted dimensions.
    if isinstance(formula, str) or not (swap.in_order(x) and swap.in_order(gate)):
        return NotImplemented
    return formula.gated(overwritten.safe_to_save(x), overwritten.safe_to_save(gate), attributes)


@functools.lru_cache(maxsize=1024)
def _second_parameter(forward: Any) -> str | None:
    return [*inspect.signature(forward).parameters, None, None, None][2]


TORCH = swap.Handler(_examine_torch, _torch_norm)
OTHER = swap.Handler(_examine_other, _other_norm)
CHANNELS = swap.Handler(_examine_channels, _channel_norm)
GATED = swap.Handler(_examine_gated, _gated_norm)
