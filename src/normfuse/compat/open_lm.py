"""open_lm's norms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import modules
from normfuse.compat.affine import AffineNorm
from normfuse.compat.keywords import also_called
from normfuse.functional import layer_norm, rms_norm
from normfuse.runtime import strides
from normfuse.runtime.private.calls import any_autocast
from normfuse.runtime.private.modules import attribute

__all__ = ["LPLayerNorm", "LayerNorm", "RmsNorm", "get_norm_class"]

# TorchScript compiles only the first branch of each forward; it cannot call the kernels.


class LayerNorm(AffineNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_gain: bool = True,
        elementwise_bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        gain, bias = bool(elementwise_gain), bool(elementwise_bias)
        super().__init__(normalized_shape, eps, gain, bias, device=device, dtype=dtype)
        self.normalized_shape = tuple(self.normalized_shape)
        self.elementwise_gain, self.elementwise_bias = elementwise_gain, elementwise_bias

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        weight, bias = attribute(self, "weight"), attribute(self, "bias")
        return layer_norm(input, self.normalized_shape, weight, bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, elementwise_gain={self.elementwise_gain}, "
            f"elementwise_bias={self.elementwise_bias}"
        )


class LPLayerNorm(LayerNorm):
    """Under autocast, it rounds its input and parameters to the autocast dtype and returns that."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # where asking about autocast crashes torch 2.13
            return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        weight, bias, dtype = attribute(self, "weight"), attribute(self, "bias"), None
        if any_autocast() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x = x.to(dtype)
            weight = None if weight is None else weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return layer_norm(x, self.normalized_shape, weight, bias, self.eps, out_dtype=dtype)


class RmsNorm(AffineNorm):
    """Normalises the last dimension, rounds to the input's dtype, and multiplies by the weight."""

    weight: nn.Parameter

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-6,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, True, None, device=device, dtype=dtype)
        self.normalized_shape = tuple(self.normalized_shape)

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
            return (wide * rstd).to(x.dtype) * self.weight
        weight, shape, dtype = attribute(self, "weight"), self.normalized_shape, x.dtype
        if len(shape) > 1 or shape[0] == 1:  # the weight is no row, so it broadcasts
            y = rms_norm(x, x.shape[-1], None, self.eps, out_dtype=dtype)
            return strides.as_elementwise(y, x) * self.weight
        if weight.dtype is not dtype:
            dtype = torch.promote_types(dtype, weight.dtype)
        y = rms_norm(x, shape, weight, self.eps, round_before_weight=True, out_dtype=dtype)
        return strides.as_elementwise(y, x)


_CLASSES: dict[str, Callable[..., nn.Module]] = {
    "default_layer_norm": modules.LayerNorm,
    "lp_layer_norm": LPLayerNorm,
    "gain_only_lp_layer_norm": functools.partial(LPLayerNorm, elementwise_bias=False),
    "gain_only_layer_norm": functools.partial(LayerNorm, elementwise_bias=False),
    "no_wb_layer_norm": functools.partial(
        LayerNorm, elementwise_gain=False, elementwise_bias=False
    ),
    "rms_norm": RmsNorm,
}


@also_called("name", "model_norm")
def get_norm_class(name: str) -> Callable[..., nn.Module]:
    """Something to call as `cls(dim, eps=...)`."""
    if name not in _CLASSES:
        raise ValueError(f"Unsupported model-norm: {name}")
    return _CLASSES[name]
