"""ixformer's fused residual, bias and LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from normfuse.functional import add_layer_norm

__all__ = ["residual_bias_ln"]


def residual_bias_ln(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    alpha: float | None = 1,
    is_post_ln: bool = True,
    output: Tensor | None = None,
    training: bool = False,
) -> Any:
    """LayerNorm of `alpha * residual + input + bias`, in the input's dtype.

    With `is_post_ln=False` it returns `(normalized, sum)`. Only `training=True` records a graph.
    The result shares the memory of `output`, which itself stays out of the graph.
    """
    if not training and torch.is_grad_enabled():
        with torch.set_grad_enabled(False):
            return residual_bias_ln(
                input, residual, bias, ln_weight, ln_bias, alpha, is_post_ln, output
            )
    # One that is in a graph already is overwritten there, or its history would be stale.
    if training and isinstance(output, Tensor) and output.is_leaf:
        output = output.detach()
    return add_layer_norm(
        input, residual, ln_weight, ln_bias,
        input_bias=bias, alpha=1 if alpha is None else alpha, return_sum=not is_post_ln,
        out_dtype=input.dtype, out=output,
    )  # fmt: skip
