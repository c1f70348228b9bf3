"""The sizes below which Python costs more than fusing saves, in elements."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from normfuse.accelerate import swap
from normfuse.ops.curves import ACTIVATIONS

# A block's operands are measured against the first two, and an activation's against the others.
# The GPU's is an estimate.
_FEWEST_IN_TRAINING, _FEWEST_IN_EVAL = 1 << 14, 1 << 19
_FEWEST_DROPPED, _FEWEST_UNDROPPED, _FEWEST_ON_GPU = 1 << 14, 1 << 19, 1 << 19


def fewest(block: nn.Module) -> int:
    if swap.is_verified(block):
        return 1
    return _FEWEST_IN_TRAINING if block.training else _FEWEST_IN_EVAL


def is_small(block: nn.Module, x: object) -> bool:
    """Whether x is a floating-point tensor that is too small to fuse the block for."""
    # `fewest`, written out: in decoding every call here runs from cold caches.
    limit = _FEWEST_IN_TRAINING if block.training else _FEWEST_IN_EVAL
    if type(x) is not Tensor or x.numel() >= limit:
        return False
    return x.is_floating_point() and type(block.__dict__.get(swap.MARK)) is not swap.Verified


def activation_pays(
    block: nn.Module, shape: Sequence[int], on_cpu: bool, function: str, dropout_p: float
) -> bool:
    elements = math.inf if swap.is_verified(block) else math.prod(shape)
    if function not in ACTIVATIONS:
        return False
    if function in ("identity", "relu") and not (dropout_p and on_cpu):
        return False
    if not on_cpu:
        return elements >= _FEWEST_ON_GPU
    return elements >= (_FEWEST_DROPPED if dropout_p else _FEWEST_UNDROPPED)
