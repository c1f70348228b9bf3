"""A gated linear unit that clamps its factors, which are the two halves of a row or interleaved.

g = min(gate, limit)        y = g * sigmoid(rate * g) * (clamp(up, -limit, limit) + offset)
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops import curves
from normfuse.ops.declaration import Named
from normfuse.ops.glu import Packed


@dataclass(frozen=True, kw_only=True)
class ClampedGlu(Packed):
    NAME = KERNEL = "clamped_glu"

    class Options(NamedTuple):
        interleaved: bool
        rate: float  # positive, as the limit is
        limit: float
        offset: float
        closed: bool  # whether a factor at its limit has a gradient, as it does up to torch 2.13

    interleaved: bool
    rate: float
    limit: float
    offset: float
    closed: bool

    def _factors(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """g and what multiplies its curve, and where each has a gradient."""
        gate, up = (input[..., ::2], input[..., 1::2]) if self.interleaved else input.chunk(2, -1)
        limit, inside = self.limit, torch.le if self.closed else torch.lt
        free = inside(gate, limit), inside(up.abs(), limit)
        g = gate.where(free[0], gate.detach().clamp(max=limit))
        return g, up.where(free[1], up.detach().clamp(-limit, limit)) + self.offset, *free

    def forward(self, given: Named) -> dict[str, Any]:
        g, u, *_ = self._factors(given["input"])
        return {"y": g * torch.sigmoid(self.rate * g) * u}

    def backward(self, given: Named) -> dict[str, Tensor]:
        (g, u, gate_is_free, up_is_free), dy = self._factors(given["input"]), given["dy"]
        dgate = (dy * u * curves.slope("silu", self.rate * g)).where(gate_is_free, 0)
        dup = (dy * g * torch.sigmoid(self.rate * g)).where(up_is_free, 0)
        both = torch.stack([dgate, dup], -1 if self.interleaved else -2)
        return {"input": both.reshape(given["input"].shape)}
