"""The dropout mask: a pure function of a seed, the row and the column.

Every back end evaluates this same function, so backward regenerates the mask and none is stored.

    a = mix(row + seed[0], seed[1])
    b = mix(row + seed[1], seed[0])
    keep = signed(mix(column + a, b)) >= (p - 1 / 2) * 2**32         (all else modulo 2**32)
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The multipliers of a low-bias 32-bit hash, found by Chris Wellons's hash-prospector project. Both
# are under 2**31, so that a product with 32 bits fits torch's int64.
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """Two words from the device's generator. They stay there, so CUDA graphs redraw them."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def threshold(p: float) -> int:
    """An element is kept when its random bits, as an int32, reach this. At p = 1 it is zeroed."""
    return min(round(p * 2**32) - 2**31, 2**31 - 1)


def keep_scale(p: float) -> float:
    """The factor on kept elements."""
    return 1 / (1 - p) if p < 1 else 0.0


def factors(seed: Tensor, shape: torch.Size, p: float, dtype: torch.dtype) -> Tensor:
    """What dropout multiplies a tensor of this shape by: 0 or 1 / (1 - p)."""
    first, second = seed.long()
    row = torch.arange(math.prod(shape[:-1]), device=seed.device)[:, None]
    column = torch.arange(math.prod(shape[-1:]), device=seed.device)
    bits = _mix(column + _mix(row + first, second), _mix(row + second, first))
    return ((bits ^ 2**31) - 2**31 >= threshold(p)).view(shape).to(dtype) * keep_scale(p)


def apply(x: Tensor, p: float, seed: Tensor | None) -> Tensor:
    """Without a seed, the mask is torch's own."""
    if p == 0:
        return x
    return F.dropout(x, p) if seed is None else x * factors(seed, x.shape, p, x.dtype)


def _mix(x: Tensor, key: Tensor) -> Tensor:
    x = x & _WORD
    x = ((x ^ (x >> 16)) * MULTIPLIERS[0]) & _WORD
    return ((x ^ (x >> 15) ^ key) * MULTIPLIERS[1]) & _WORD
