"""What the adapters' modules share: a weight and a bias, each of which may be absent."""

from numbers import Integral
from typing import Any

import torch
from torch import nn


class AffineNorm(nn.Module):
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self, normalized_shape: Any, eps: float, weight: bool, bias: bool | None, **factory: Any
    ) -> None:
        """An absent parameter is None. With `bias=None` there is no such attribute at all."""
        super().__init__()
        one = isinstance(normalized_shape, Integral)
        self.normalized_shape: Any = torch.Size([normalized_shape] if one else normalized_shape)
        self.eps = eps
        for name, present in (("weight", weight), ("bias", bias)):
            if present is None:
                continue
            value = nn.Parameter(torch.empty(self.normalized_shape, **factory)) if present else None
            self.register_parameter(name, value)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        return f"{tuple(self.normalized_shape)}, eps={self.eps}"
