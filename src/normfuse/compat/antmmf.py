"""The speed-up pass of AntMMF and SkySense++, which stood on ATorch and apex."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import accelerate
from normfuse.accelerate.plan.devices import is_supported
from normfuse.compat.keywords import also_called
from normfuse.runtime import activation
from normfuse.runtime.private.calls import recorded

__all__ = [
    "DefaultStrategy",
    "is_atorch_available",
    "linear_gelu_forward",
    "replace_layer_norm",
    "replace_linear_gelu",
    "replace_speedup_op",
]


class DefaultStrategy:
    replace_mha = True
    replace_layernorm = True
    replace_linear_gelu = False


def is_atorch_available(raise_error: bool = True, log: str | None = None) -> bool:
    """Callers ask this before they run the pass. It needs no ATorch here, so it always can run."""
    return True


def replace_speedup_op(model: nn.Module, strategy: Any = DefaultStrategy) -> nn.Module:
    """Accelerate the kinds that the strategy's attributes ask for, in place. Returns the model."""
    norms = strategy.replace_layernorm
    accelerate(
        model,
        norms=norms,
        residuals=norms,
        attention=strategy.replace_mha,
        mlp=strategy.replace_linear_gelu,
        loss=False,
    )
    if getattr(strategy, "replace_sync_batchnorm", False):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return model


def replace_layer_norm(module: nn.Module, cur_name: str) -> nn.Module:
    """Norms alone. The original used `cur_name` only to log."""
    return accelerate(module, residuals=False, attention=False, mlp=False, loss=False)


def replace_linear_gelu(module: nn.Module, cur_name: str) -> nn.Module:
    """MLPs alone."""
    return accelerate(module, norms=False, residuals=False, attention=False, loss=False)


@also_called("input", "input_")
def linear_gelu_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    """Linear, exact GELU, linear. Backward keeps one tensor of the hidden size."""
    hidden = F.linear(input, weight1, bias1)
    if torch.compiler.is_compiling() or recorded() or not is_supported(hidden):
        return F.linear(F.gelu(hidden), weight2, bias2)
    return activation.activate_linear(hidden, None, "gelu", 0.0, weight2, bias2)
