"""apex's fused norms. `memory_efficient` is `save_output`."""

from collections.abc import Sequence

from torch import Tensor

from normfuse.compat.affine import AffineNorm
from normfuse.functional import layer_norm, rms_norm
from normfuse.runtime.private.modules import attribute

__all__ = [
    "FastLayerNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
]


class _Fused(AffineNorm):
    _centers: bool
    _mixed = False  # whether the output has the parameters' dtype

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        affine = elementwise_affine
        super().__init__(normalized_shape, eps, affine, affine and self._centers)
        self.elementwise_affine, self.memory_efficient = affine, memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        weight, shape, saves = (
            attribute(self, "weight"),
            self.normalized_shape,
            self.memory_efficient,
        )
        dtype = weight.dtype if self._mixed else None
        if not self._centers:
            return rms_norm(input, shape, weight, self.eps, out_dtype=dtype, save_output=saves)
        bias = attribute(self, "bias")
        return layer_norm(input, shape, weight, bias, self.eps, out_dtype=dtype, save_output=saves)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, elementwise_affine={self.elementwise_affine}"


class _Mixed(_Fused):
    _mixed = True

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
    ) -> None:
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

    @property
    def epsilon(self) -> float:
        return self.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.eps = value
