"""The functions of activations, gates and scales, and their slopes."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}
ACTIVATIONS = ("identity", "relu", *_GELUS, "silu", "quick_gelu")
_QUICK = 1.702  # QuickGELU is z * sigmoid(1.702 z)


def value(function: str, z: Tensor) -> Tensor:
    if function in _GELUS:
        return F.gelu(z, approximate=_GELUS[function])
    if function in ("identity", "one_plus"):
        return z if function == "identity" else 1 + z
    if function == "quick_gelu":
        return z * torch.sigmoid(_QUICK * z)
    return F.relu(z) if function == "relu" else F.silu(z) if function == "silu" else z.sigmoid()


def slope(function: str, z: Tensor) -> Tensor | float:
    if function in _GELUS:
        ones = torch.ones_like(z)
        return cast(Tensor, torch.ops.aten.gelu_backward(ones, z, approximate=_GELUS[function]))
    if function in ("identity", "one_plus"):
        return 1.0
    if function == "relu":
        return ~(z <= 0)  # as in torch, a NaN lets its gradient through
    z = _QUICK * z if function == "quick_gelu" else z
    share, rest = torch.sigmoid(z), torch.sigmoid(-z)
    return share * rest if function == "sigmoid" else share * (1 + z * rest)
