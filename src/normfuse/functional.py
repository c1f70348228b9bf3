"""The plain and the add norms. docs/api.md describes every argument."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from normfuse import shortcut
from normfuse.dispatch import norm
from normfuse.ops.declaration import Request


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    save_output: bool = False,
) -> Tensor:
    """`F.layer_norm`: normalise the last dimensions to mean 0 and variance 1, scale and shift.

    Args:
        weight_offset: Added to `weight` in float32; 1.0 gives Gemma's `1 + weight`.
        round_before_weight: Round to the input's dtype before the weight, as Llama does.
        out_dtype: The result's dtype. By default torch's, under autocast too.
        out: Write the result here and return it. It may be `input`.
        save_output: Keep the result for backward, in place of a tensor of the norm's own.
    """
    if type(normalized_shape) is list:
        normalized_shape = tuple(normalized_shape)
    request: tuple[Any, ...] = (
        "layer_norm",
        normalized_shape,
        eps,
        weight_offset,
        round_before_weight,
        out_dtype,
    )
    if save_output and is_grad_enabled():
        request = _saving_output(request)
    y = shortcut.run(request, input, weight, bias) if out is None else None
    return norm(request, input, None, None, weight, bias, out) if y is None else y


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    save_output: bool = False,
) -> Tensor:
    """`F.rms_norm`: divide the last dimensions by their root mean square, and scale.

    `eps=None` is float32's epsilon, or float64's for float64 input. For keywords see `layer_norm`.
    """
    if type(normalized_shape) is list:
        normalized_shape = tuple(normalized_shape)
    request: tuple[Any, ...] = (
        "rms_norm",
        normalized_shape,
        eps,
        weight_offset,
        round_before_weight,
        out_dtype,
    )
    if save_output and is_grad_enabled():
        request = _saving_output(request)
    y = shortcut.run(request, input, weight, None) if out is None else None
    return norm(request, input, None, None, weight, None, out) if y is None else y


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    sum_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    save_output: bool = False,
) -> Any:
    """LayerNorm over the last dimension of `h = alpha * residual + dropout(input + input_bias)`.

    Args:
        dropout_p: Always applied, so pass 0 outside training.
        return_sum: Return `(y, h)`, where `y` is the norm of `h` as returned. Otherwise the result
            is `y` alone and the sum is never rounded.
        sum_dtype: The dtype of `h`. By default that of `input + residual`.

    The other keywords are as in `layer_norm`.
    """
    request: tuple[Any, ...] = (
        "add_layer_norm", None, eps, weight_offset, round_before_weight, out_dtype,
        alpha, dropout_p, return_sum, sum_dtype,
    )  # fmt: skip
    if save_output and is_grad_enabled():
        request = _saving_output(request)
    return norm(request, input, residual, input_bias, weight, bias, out)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    sum_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    save_output: bool = False,
) -> Any:
    """RMSNorm over the last dimension of `h = alpha * residual + dropout(input + input_bias)`.

    `eps` is as in `rms_norm`, and keywords are as in `add_layer_norm`.
    """
    request: tuple[Any, ...] = (
        "add_rms_norm", None, eps, weight_offset, round_before_weight, out_dtype,
        alpha, dropout_p, return_sum, sum_dtype,
    )  # fmt: skip
    if save_output and is_grad_enabled():
        request = _saving_output(request)
    return norm(request, input, residual, input_bias, weight, None, out)


def _saving_output(request: tuple[Any, ...]) -> Request:
    return Request(*request)._replace(save_output=True)
