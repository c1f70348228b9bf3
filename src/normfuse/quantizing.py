"""`quantized`, which wraps a norm so that its kernel writes one byte for each element."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from normfuse import functional
from normfuse.ops import checks
from normfuse.ops.adaptive import AdaptiveNorm
from normfuse.ops.declaration import Operation
from normfuse.ops.gated import GatedNorm
from normfuse.ops.quantization import LIMITS, Quantized
from normfuse.ops.scaled_add import AddAdaptiveNorm
from normfuse.runtime import route
from normfuse.runtime.wrapped import Wrapped

_WITH_OUT_DTYPE = (
    functional.layer_norm,
    functional.rms_norm,
    functional.add_layer_norm,
    functional.add_rms_norm,
)
# The others have that option but no keyword for it. With each one's operation, whether it centres.
_OTHERS: dict[Any, tuple[type[Operation], bool]] = {
    functional.gated_rms_norm: (GatedNorm, False),
    functional.adaptive_layer_norm: (AdaptiveNorm, True),
    functional.adaptive_rms_norm: (AdaptiveNorm, False),
    functional.add_adaptive_layer_norm: (AddAdaptiveNorm, True),
    functional.add_adaptive_rms_norm: (AddAdaptiveNorm, False),
}
_SIGNATURES = {function: inspect.signature(function) for function in _OTHERS}


def quantized(function: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """A plain, add, gated or adaptive norm that returns `(q, scales)`, and then any sum.

    `scales` is float32, with one value for each row: its largest unrounded `|y|` over 127 or 448.
    So `y` is about `q * scales`. It is for inference, and raises if a gradient is needed.

    Args:
        dtype: Of `q`: `torch.int8` or `torch.float8_e4m3fn`.
    """
    if function not in (*_WITH_OUT_DTYPE, *_OTHERS):
        names = ", ".join(f"normfuse.{each.__name__}" for each in (*_WITH_OUT_DTYPE, *_OTHERS))
        raise TypeError(f"quantized: function is {function!r}, expected one of {names}")
    if checks.dtype("quantized", "dtype", dtype, tuple(LIMITS)) is None:
        raise TypeError("quantized: dtype is None, expected one of int8, float8_e4m3fn")
    option = Quantized(dtype)

    def by_keyword(*args: Any, out_dtype: Any = None, **kwargs: Any) -> Any:
        if out_dtype is not None:
            raise TypeError(
                f"{function.__name__}: out_dtype is {out_dtype!r}, "
                "expected None for a quantised result"
            )
        return function(*args, out_dtype=option, **kwargs)

    def by_signature(*args: Any, **kwargs: Any) -> Any:
        bound = _SIGNATURES[function].bind(*args, **kwargs)
        bound.apply_defaults()
        (kind, center), given = _OTHERS[function], dict(bound.arguments)
        operands = tuple([given.pop(name) for name in kind.names()])
        options = kind.Options(center=center, out_dtype=option, **given)
        return route.run(function, kind, options, operands)

    call = by_signature if function in _OTHERS else by_keyword
    return Wrapped(call, quantized, function, dtype)
