"""The calls that only `accelerate` makes, in the form of public functions, for the table."""

from typing import Any

from torch import Tensor

from normfuse import functional
from normfuse.ops.branch_add import ScaledAdd
from normfuse.ops.channel import ChannelNorm
from normfuse.ops.clamped_glu import ClampedGlu
from normfuse.ops.gated import GatedNorm
from normfuse.runtime import route
from normfuse.runtime.activation import activate, gate_halves


def activation(
    input: Tensor, bias: Tensor | None = None, *, function: str, dropout_p: float = 0.0
) -> Tensor:
    return activate(input, bias, function, dropout_p)


def packed_glu(input: Tensor, *, function: str = "silu", gate_first: bool = True) -> Tensor:
    return gate_halves(input, function, gate_first)


def clamped_glu(input: Tensor, **given: Any) -> Any:
    return route.run(clamped_glu, ClampedGlu, ClampedGlu.Options(**given), (input,))


def scaled_add(input: Tensor, residual: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
    return route.run(scaled_add, ScaledAdd, ScaledAdd.Options(), (input, residual, bias, scale))


# A model's own norm may add one to its weight, round early or return another dtype. These two
# public functions have no keywords for that.


def probed_gated_rms_norm(input: Tensor, gate: Tensor, weight: Tensor, **given: Any) -> Any:
    options = GatedNorm.Options(group_size=None, eps=None, gate_first=False)._replace(**given)
    return route.run(functional.gated_rms_norm, GatedNorm, options, (input, gate, weight))


def probed_channel_layer_norm(input: Tensor, weight: Tensor, bias: Tensor, **given: Any) -> Any:
    options = ChannelNorm.Options(center=True, eps=1e-5, **given)
    return route.run(functional.channel_layer_norm, ChannelNorm, options, (input, weight, bias))
