"""The fused LayerNorm of Protenix and FastFold."""

from collections.abc import Sequence
from numbers import Integral, Real

from torch import Tensor

from normfuse.compat.affine import AffineNorm
from normfuse.functional import layer_norm
from normfuse.runtime.private.modules import attribute

__all__ = ["FusedLayerNorm", "FusedLayerNormAffineFunction"]

_EPS = 1e-5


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
    """FastFold and older Protenix pass `(normalized_shape, eps)`, so a float there is `eps`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        create_scale: bool | float = True,
        create_offset: bool = True,
        eps: float = _EPS,
    ) -> None:
        if isinstance(create_scale, Real) and not isinstance(create_scale, Integral):
            if eps != _EPS:
                raise TypeError(f"FusedLayerNorm: eps is given twice, as {create_scale} and {eps}")
            create_scale, eps = True, float(create_scale)
        super().__init__(normalized_shape, eps, bool(create_scale), bool(create_offset))

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = attribute(self, "weight"), attribute(self, "bias")
        return _norm(input, weight, bias, self.normalized_shape, self.eps)
