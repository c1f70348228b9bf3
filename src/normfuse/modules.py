"""torch's norm modules on the fused kernels: the same arguments and state-dict keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.functional import (
    channel_layer_norm,
    channel_rms_norm,
    group_norm,
    layer_norm,
    rms_norm,
)
from normfuse.ops import checks

# TorchScript compiles only the first branch of each forward; it cannot call the kernels.


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `normfuse.layer_norm`, which explains `save_output`."""

    def __init__(self, *args: Any, save_output: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.save_output = save_output

    def forward(self, input: Tensor) -> Tensor:
        shape, weight, bias = self.normalized_shape, self.weight, self.bias
        if torch.jit.is_scripting():
            return F.layer_norm(input, shape, weight, bias, self.eps)
        return layer_norm(input, shape, weight, bias, self.eps, save_output=self.save_output)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `normfuse.rms_norm`, which explains `save_output`."""

    def __init__(self, *args: Any, save_output: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.save_output = save_output

    def forward(self, x: Tensor) -> Tensor:
        shape, weight = self.normalized_shape, self.weight
        if torch.jit.is_scripting():
            return torch.rms_norm(x, shape, weight, self.eps)
        return rms_norm(x, shape, weight, self.eps, save_output=self.save_output)


class LayerNorm2d(nn.LayerNorm):
    """LayerNorm over the channels of [batch, channels, ...]. The first argument is their number."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            rows = input.movedim(1, -1)
            rows = F.layer_norm(rows, self.normalized_shape, self.weight, self.bias, self.eps)
            return rows.movedim(-1, 1)
        return channel_layer_norm(input, self.weight, self.bias, self.eps)


class RMSNorm2d(nn.RMSNorm):
    """RMSNorm over the channels of [batch, channels, ...]. The first argument is their number."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            rows = torch.rms_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.eps)
            return rows.movedim(-1, 1)
        return channel_rms_norm(x, self.weight, self.eps)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, computed by `normfuse.group_norm`, which explains `activation`."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = checks.activation("GroupNorm", activation)

    def forward(self, input: Tensor) -> Tensor:
        groups, weight, bias = self.num_groups, self.weight, self.bias
        if torch.jit.is_scripting():
            z = F.group_norm(input, groups, weight, bias, self.eps)
            return z if self.activation is None else F.silu(z)
        return group_norm(input, groups, weight, bias, self.eps, activation=self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activation={self.activation!r}" * bool(self.activation)
