"""torch's GroupNorm, known by its forward."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import norms, overwritten, stock, swap
from normfuse.accelerate.swap import Finding, Place
from normfuse.functional import group_norm
from normfuse.runtime.private.modules import attribute

KIND = "group_norm"
_FORWARD, _FUNCTION = stock.forward(nn.GroupNorm), stock.function("group_norm")


def is_torchs(module: object) -> bool:
    if not isinstance(module, nn.GroupNorm):
        return False
    return swap.original_class(module).forward is _FORWARD and F.group_norm is _FUNCTION


def takes(module: Any, x: Any) -> bool:
    """Whether the kernel gives stock's result for this input. If not, stock runs, or raises."""
    if not (is_torchs(module) and swap.served(x) and x.ndim > 2 and x.numel() > x.shape[0]):
        return False
    groups, channels = module.num_groups, x.shape[1]
    if type(groups) is not int or groups < 1 or channels % groups:
        return False
    if not (x.is_cpu or x.is_contiguous()):  # a GPU's layout depends on torch's release
        return False
    weight, bias = attribute(module, "weight"), attribute(module, "bias")
    return norms.parameters_fit(weight, bias, channels, x.device)


def run(module: Any, x: Tensor, activation: str | None) -> Tensor:
    x = x if x.ndim in (4, 5) else x.contiguous()  # torch has no other channels-last format
    weight, bias = attribute(module, "weight"), attribute(module, "bias")
    x = overwritten.safe_to_save(x)
    return group_norm(x, module.num_groups, weight, bias, module.eps, activation=activation)


def _examine(module: nn.Module, place: Place) -> list[Finding]:
    if not isinstance(module, nn.GroupNorm):
        return []
    if swap.original_class(module).forward is modules.GroupNorm.forward:
        return [Finding(KIND, False, norms.ALREADY)]
    return [
        Finding(KIND, is_torchs(module), "" if is_torchs(module) else "its code is not torch's")
    ]


def _forward(module: nn.Module, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if args or kwargs or not takes(module, x) else run(module, x, None)


HANDLER = swap.Handler(_examine, _forward)
