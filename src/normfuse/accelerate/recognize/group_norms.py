"""torch's GroupNorm, known by its forward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import swap
from normfuse.accelerate.plan import devices, overwritten
from normfuse.accelerate.probe import probing, stock
from normfuse.accelerate.recognize import norms
from normfuse.accelerate.swap import Finding, Place
from normfuse.functional import group_norm
from normfuse.runtime.private.modules import attribute

KIND = "group_norm"
_FORWARD, _FUNCTION = stock.forward(nn.GroupNorm), stock.function("group_norm")
# By device and rank. What torch does on a GPU depends on its release, so it is asked.
_layouts: dict[tuple[torch.device, int], bool] = {}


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
    if _keeps_layout(x) is None:
        return False
    weight, bias = attribute(module, "weight"), attribute(module, "bias")
    return norms.parameters_fit(weight, bias, channels, x.device)


def run(module: Any, x: Tensor, activation: str | None) -> Tensor:
    x = x if _keeps_layout(x) else x.contiguous()
    weight, bias = attribute(module, "weight"), attribute(module, "bias")
    x = overwritten.safe_to_save(x)
    return group_norm(x, module.num_groups, weight, bias, module.eps, activation=activation)


def _keeps_layout(x: Tensor) -> bool | None:
    """Whether stock would give channels-last input such a result. None if that is unknown."""
    if x.ndim not in (4, 5):  # torch has no other channels-last format
        return False
    if x.is_contiguous() or not devices.on_gpu(x):
        return True
    key = x.device, x.ndim
    if key not in _layouts and not probing.is_capturing():
        if type(found := probing.isolated(lambda: _probe_layout(*key))) is bool:
            _layouts[key] = found
    return _layouts.get(key)


def _probe_layout(device: torch.device, ndim: int) -> bool:
    x = probing.noise(*[2] * ndim).to(device).movedim(-1, 1)
    return not F.group_norm(x, 1).is_contiguous()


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
