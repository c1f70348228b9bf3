"""Which modules are norms that can be fused, and their fused forwards."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse import modules
from normfuse.accelerate import swap
from normfuse.functional import layer_norm, rms_norm

_KINDS: dict[type, str] = {nn.LayerNorm: "layer_norm", nn.RMSNorm: "rms_norm"}


def examine(module: nn.Module) -> tuple[str, str] | None:
    """The kind of norm, and the reason to leave it alone ("" for none). None if it is no norm."""
    original = swap.original_class(module)
    if kind := _KINDS.get(original):
        return kind, "its forward was replaced on the instance" if "forward" in vars(module) else ""
    if original in (modules.LayerNorm, modules.RMSNorm):
        return _KINDS[original.__bases__[0]], "it is normfuse's own, and fused already"
    if isinstance(module, tuple(_KINDS)) or re.search("(Layer|RMS)Norm", original.__name__):
        return "norm", f"{original.__name__} is not exactly nn.LayerNorm or nn.RMSNorm"
    return None


# TorchScript compiles only the last line of each.


def _layer_norm(self, input: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    if not torch.jit.is_scripting():
        if swap.MARK in self.__dict__:
            return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
    return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def _rms_norm(self, x: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    if not torch.jit.is_scripting():
        if swap.MARK in self.__dict__:
            return rms_norm(x, self.normalized_shape, self.weight, self.eps)
    return torch.rms_norm(x, self.normalized_shape, self.weight, self.eps)


swap.FORWARDS.update(layer_norm=_layer_norm, rms_norm=_rms_norm)
