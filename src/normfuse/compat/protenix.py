"""The fused LayerNorm of Protenix and FastFold."""

from collections.abc import Sequence

from torch import Tensor

from normfuse.compat.affine import AffineNorm
from normfuse.functional import layer_norm
from normfuse.runtime.private.modules import attribute

__all__ = ["FusedLayerNorm", "FusedLayerNormAffineFunction"]


def _norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: int | Sequence[int],
    eps: float,
) -> Tensor:
    """LayerNorm in the input's dtype, to which the parameters are rounded, under autocast too."""
    dtype = input.dtype
    if weight is not None and weight.dtype is not dtype:
        weight = weight.to(dtype)
    if bias is not None and bias.dtype is not dtype:
        bias = bias.to(dtype)
    return layer_norm(input, normalized_shape, weight, bias, eps, out_dtype=dtype)


class FusedLayerNormAffineFunction:
    apply = staticmethod(_norm)


class FusedLayerNorm(AffineNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        create_scale: bool = True,
        create_offset: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(normalized_shape, eps, create_scale, create_offset)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = attribute(self, "weight"), attribute(self, "bias")
        return _norm(input, weight, bias, self.normalized_shape, self.eps)
