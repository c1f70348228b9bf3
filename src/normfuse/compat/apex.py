"""apex's fused norms. `memory_efficient` is `save_output`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.compat.affine import AffineNorm
from normfuse.compat.keywords import also_called
from normfuse.functional import layer_norm, rms_norm
from normfuse.runtime.private.modules import attribute

__all__ = [
    "FastLayerNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]

Shape = int | Sequence[int]
_ROUNDS_ON = "cuda"  # apex follows no other device's autocast


def _norm(
    input: Tensor,
    weight: Any,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    saves: bool,
    centers: bool,
    mixed: bool,
) -> Tensor:
    """With `mixed`, the output has the weight's dtype."""
    dtype = None
    if torch.is_autocast_enabled(_ROUNDS_ON) and input.device.type == _ROUNDS_ON:
        input, weight, bias = _rounded(input), _rounded(weight), _rounded(bias)
        dtype = input.dtype
    if mixed:
        dtype = weight.dtype
    if centers:
        return layer_norm(input, shape, weight, bias, eps, out_dtype=dtype, save_output=saves)
    return rms_norm(input, shape, weight, eps, out_dtype=dtype, save_output=saves)


def _rounded(tensor: Tensor | None) -> Any:
    if tensor is None or tensor.dtype == torch.float64 or not tensor.is_floating_point():
        return tensor
    return tensor.to(torch.get_autocast_dtype(_ROUNDS_ON))


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(input, None, None, normalized_shape, eps, memory_efficient, True, False)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _norm(input, weight, bias, normalized_shape, eps, memory_efficient, True, False)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Its output has the parameters' dtype."""
    return _norm(input, weight, bias, normalized_shape, eps, memory_efficient, True, True)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(input, None, None, normalized_shape, eps, memory_efficient, False, False)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _norm(input, weight, None, normalized_shape, eps, memory_efficient, False, False)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Its output has the weight's dtype."""
    return _norm(input, weight, None, normalized_shape, eps, memory_efficient, False, True)


class _Fused(AffineNorm):
    __constants__ = ("_centers", "_mixed")
    _centers: bool
    _mixed = False

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        affine = bool(elementwise_affine)
        super().__init__(normalized_shape, eps, affine, affine if self._centers else None)
        self.elementwise_affine, self.memory_efficient = affine, memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._scripted(input)
        weight = attribute(self, "weight")
        bias = attribute(self, "bias") if self._centers else None
        return _norm(
            input, weight, bias, self.normalized_shape, self.eps, self.memory_efficient,
            self._centers, self._mixed,
        )  # fmt: skip

    def _scripted(self, input: Tensor) -> Tensor:
        """TorchScript cannot call the kernels, and torch's norms refuse most mixed dtypes."""
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        shape, eps, weight = self.normalized_shape, float(self.eps), self.weight
        if self._centers:
            y = F.layer_norm(x, shape, None, None, eps)
        else:
            y = torch.rms_norm(x, shape, None, eps)
        if weight is None:
            return y.to(input.dtype)
        y = y * weight
        if self._centers:
            bias = self.bias
            if bias is not None:
                y = y + bias
        return y.to(weight.dtype if self._mixed else input.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, elementwise_affine={self.elementwise_affine}"


class _Mixed(_Fused):
    _mixed = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        elementwise_affine: bool = True,
    ) -> None:
        if not elementwise_affine:
            raise RuntimeError(  # apex's type, which its callers may catch
                f"{type(self).__name__}: elementwise_affine is {elementwise_affine}, "
                "expected True, because the output takes the weight's dtype"
            )
        super().__init__(normalized_shape, eps, True, memory_efficient)


class FusedLayerNorm(_Fused):
    _centers = True


class FusedRMSNorm(_Fused):
    _centers = False


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """Its output has the parameters' dtype."""


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """Its output has the weight's dtype."""


class FastLayerNorm(FusedLayerNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, True, memory_efficient)

    forward = also_called("input", "x")(FusedLayerNorm.forward)

    @property
    def epsilon(self) -> float:
        return self.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.eps = value
