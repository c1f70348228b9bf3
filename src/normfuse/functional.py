"""Every public function. docs/api.md describes their arguments."""

# mypy: disable-error-code="no-any-return"

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.adaptive import AdaptiveNorm
from normfuse.ops.add import AddNorm
from normfuse.ops.channel import ChannelNorm
from normfuse.ops.gated import GatedNorm
from normfuse.ops.glu import Glu
from normfuse.ops.group import GroupNorm
from normfuse.ops.loss import CrossEntropy
from normfuse.ops.plain import PlainNorm
from normfuse.ops.rotary import Rotary, RotaryNorm
from normfuse.ops.scaled_add import AddAdaptiveNorm, ScaledAddNorm
from normfuse.runtime.loss import head, logits
from normfuse.runtime.route import ROUTES

# Each `options` below is its operation's `Options`, as a plain tuple.
_LAYER, _RMS = True, False  # center
_plain, _add, _channel, _gated, _adaptive = (
    ROUTES[kind.NAME] for kind in (PlainNorm, AddNorm, ChannelNorm, GatedNorm, AdaptiveNorm)
)
_scaled_add, _add_adaptive = (ROUTES[kind.NAME] for kind in (ScaledAddNorm, AddAdaptiveNorm))
_group, _glu, _rotary, _rotary_norm = (
    ROUTES[kind.NAME] for kind in (GroupNorm, Glu, Rotary, RotaryNorm)
)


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
    options = (
        normalized_shape, _LAYER, eps, weight_offset, round_before_weight, out_dtype, save_output,
    )  # fmt: skip
    return _plain(layer_norm, options, input, weight, bias, out)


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
    options = (
        normalized_shape, _RMS, eps, weight_offset, round_before_weight, out_dtype, save_output,
    )  # fmt: skip
    return _plain(rms_norm, options, input, weight, None, out)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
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
        input_scale: Multiplies the result of the dropout, and broadcasts to `h`: [width] is
            LayerScale, [batch, 1, 1] is stochastic depth, and [batch, 1, width] is DiT's gate.
        dropout_p: Always applied, so pass 0 outside training.
        return_sum: Return `(y, h)`, where `y` is the norm of `h` as returned. Otherwise the result
            is `y` alone and the sum is never rounded.
        sum_dtype: The dtype of `h`. By default that of `input * input_scale + residual`.

    The other keywords are as in `layer_norm`.
    """
    options = (
        _LAYER, eps, alpha, dropout_p, return_sum, sum_dtype,
        weight_offset, round_before_weight, out_dtype, save_output,
    )  # fmt: skip
    if input_scale is not None:
        operands = input, residual, input_bias, input_scale, weight, bias
        return _scaled_add(add_layer_norm, options, *operands, out)
    return _add(add_layer_norm, options, input, residual, input_bias, weight, bias, out)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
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
    options = (
        _RMS, eps, alpha, dropout_p, return_sum, sum_dtype,
        weight_offset, round_before_weight, out_dtype, save_output,
    )  # fmt: skip
    if input_scale is not None:
        operands = input, residual, input_bias, input_scale, weight, None
        return _scaled_add(add_rms_norm, options, *operands, out)
    return _add(add_rms_norm, options, input, residual, input_bias, weight, None, out)


def channel_layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int = 1,
) -> Tensor:
    """LayerNorm over one inner dimension, as in ConvNeXt. It keeps the input's memory format."""
    return _channel(channel_layer_norm, (dim, _LAYER, eps), input, weight, bias)


def channel_rms_norm(
    input: Tensor, weight: Tensor | None = None, eps: float | None = None, *, dim: int = 1
) -> Tensor:
    """RMSNorm over one inner dimension. It keeps the input's memory format."""
    return _channel(channel_rms_norm, (dim, _RMS, eps), input, weight, None)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`F.group_norm` of [batch, channels, ...]. The result is channels-last if the input is.

    Args:
        activation: "silu" applies SiLU to the result, which is not rounded in between.
    """
    return _group(group_norm, (num_groups, eps, activation), input, weight, bias)


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate_first: bool = False,
    group_size: int | None = None,
    function: str = "silu",
) -> Tensor:
    """`rms_norm(input) * weight * silu(gate)` over the last dimension, in the input's dtype.

    Args:
        gate: Has the input's shape.
        gate_first: Normalise `input * silu(gate)` instead, as Mamba 2 does.
        group_size: Normalise each run of this many columns on its own.
        function: "sigmoid" takes the place of SiLU.
    """
    return _gated(gated_rms_norm, (group_size, eps, gate_first, function), input, gate, weight)


def adaptive_layer_norm(
    input: Tensor, scale: Tensor, shift: Tensor | None, eps: float = 1e-5, *, sigmoid: bool = False
) -> Tensor:
    """`n * (1 + scale) + shift`, where n is the input normalised over its last dimension.

    Args:
        scale, shift: Broadcast to the input as in torch: [batch, 1, width] for each sample of
            [batch, tokens, width], or the input's shape for each row.
        sigmoid: `n * sigmoid(scale) + shift` instead, as in Protenix.
    """
    return _adaptive(adaptive_layer_norm, (_LAYER, eps, sigmoid), input, scale, shift)


def adaptive_rms_norm(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    eps: float | None = None,
    *,
    sigmoid: bool = False,
) -> Tensor:
    """`adaptive_layer_norm` without subtracting the mean."""
    return _adaptive(adaptive_rms_norm, (_RMS, eps, sigmoid), input, scale, shift)


def add_adaptive_layer_norm(
    input: Tensor,
    residual: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    eps: float = 1e-5,
    *,
    sigmoid: bool = False,
    input_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    alpha: float = 1.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    sum_dtype: torch.dtype | None = None,
) -> Any:
    """`adaptive_layer_norm` of the sum `h`, which `add_layer_norm` explains with its keywords."""
    options = (_LAYER, eps, sigmoid, alpha, dropout_p, return_sum, sum_dtype)
    operands = input, residual, input_bias, input_scale, scale, shift
    return _add_adaptive(add_adaptive_layer_norm, options, *operands)


def add_adaptive_rms_norm(
    input: Tensor,
    residual: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    eps: float | None = None,
    *,
    sigmoid: bool = False,
    input_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    alpha: float = 1.0,
    dropout_p: float = 0.0,
    return_sum: bool = False,
    sum_dtype: torch.dtype | None = None,
) -> Any:
    """`add_adaptive_layer_norm` without subtracting the mean."""
    options = (_RMS, eps, sigmoid, alpha, dropout_p, return_sum, sum_dtype)
    operands = input, residual, input_bias, input_scale, scale, shift
    return _add_adaptive(add_adaptive_rms_norm, options, *operands)


def glu(
    gate: Tensor,
    up: Tensor,
    *,
    function: str = "silu",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`function(gate) * up`, as in a gated MLP. The two halves of one tensor are read in place.

    Args:
        function: "silu", "gelu", "gelu_tanh" or "sigmoid".
        out_dtype: The result's dtype. By default that of `gate * up`.
        out: Write the result here and return it. It may be `gate` or `up`.
    """
    return _glu(glu, (function, out_dtype), gate, up, out)


def rotary(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x * cos + turn(x) * sin` on the first `cos.shape[-1]` columns. The rest pass through.

    `turn` maps the two halves (a, b) of those columns to (-b, a). The result has the input's order
    of strides.

    Args:
        cos, sin: A value for each of those columns. They broadcast over the other dimensions.
        interleaved: `turn` takes each neighbouring pair instead.
        out_dtype: The result's dtype. By default the expression's in torch.
        out: Write the result here and return it. It may be `input`.
    """
    return _rotary(rotary, (interleaved, out_dtype), input, cos, sin, out)


def rotary_layer_norm(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`rotary` of `layer_norm` over the last dimension, which is not rounded in between."""
    options = (interleaved, _LAYER, eps, weight_offset, round_before_weight, out_dtype)
    return _rotary_norm(rotary_layer_norm, options, input, cos, sin, weight, bias, out)


def rotary_rms_norm(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`rotary` of `rms_norm` over the last dimension, which is not rounded in between."""
    options = (interleaved, _RMS, eps, weight_offset, round_before_weight, out_dtype)
    return _rotary_norm(rotary_rms_norm, options, input, cos, sin, weight, None, out)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` with the classes in the last dimension, and a float32 result.

    If nothing else holds the logits' memory by backward, their gradient is written over them.

    Args:
        target: A class for each row. It has the input's shape, without the last dimension.
        ignore_index: Rows with this label have no loss, and do not count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each label that is spread over all the classes.
        scale: Multiplies the input. It must be positive.
        softcap: The logits are then `softcap * tanh(scale * input / softcap)`.
    """
    options = CrossEntropy.Options(ignore_index, reduction, label_smoothing, scale, softcap)
    return logits.cross_entropy(cross_entropy, options, input, target)


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(input, weight, bias), target)`, in pieces that skip ignored rows."""
    options = CrossEntropy.Options(ignore_index, reduction, label_smoothing, scale, softcap)
    return head.linear_cross_entropy(linear_cross_entropy, options, input, weight, target, bias)
