"""torch's norm modules on the fused kernels: the same arguments and state-dict keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.functional import layer_norm, rms_norm

# TorchScript compiles only the first branch of each forward; it cannot call the kernels.


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `normfuse.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `normfuse.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
