"""What a fused loss runs, and the stand-in for logits that transformers' own losses are given."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.accelerate.plan.devices import autocast_dtype
from normfuse.functional import cross_entropy, linear_cross_entropy
from normfuse.ops.loss import REDUCTIONS

# The arguments of `F.cross_entropy` after the target, with their defaults. Only OPTIONS may differ.
DEFAULTS: dict[str, object] = {
    "weight": None, "size_average": None, "ignore_index": -100, "reduce": None,
    "reduction": "mean", "label_smoothing": 0.0,
}  # fmt: skip
OPTIONS = ("ignore_index", "reduction", "label_smoothing")

# Takes the target, with the logits' rows in any shape, and the options.
Loss = Callable[..., Tensor]


def are_options(given: dict[str, Any]) -> bool:
    """Whether a kernel computes the loss with these arguments."""
    found: dict[str, Any] = DEFAULTS | given
    if any(name not in OPTIONS and found[name] is not None for name in found):
        return False
    smoothing = found["label_smoothing"]
    smooths = type(smoothing) in (int, float) and 0 <= smoothing <= 1
    return smooths and type(found["ignore_index"]) is int and found["reduction"] in REDUCTIONS


def of_logits(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return cross_entropy(logits, target.reshape(logits.shape[:-1]), **options)


def of_head(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, **options: Any
) -> Tensor:
    return linear_cross_entropy(input, weight, target.reshape(input.shape[:-1]), bias, **options)


def as_stock(loss: Loss, dtype: torch.dtype, target: Tensor, **options: object) -> Tensor:
    """With the shape and the dtype that torch gives for logits of this dtype."""
    result = loss(target, **options)
    result = result.reshape(target.shape) if result.ndim else result
    return result if autocast_dtype(target.device) else result.to(dtype)


class StandIn:
    """Logits, which follow a cast and a view. Anything else is done to the real ones."""

    def __init__(
        self,
        loss: Loss,
        real: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._loss, self._real = loss, functools.cache(real)
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device

    def float(self) -> "StandIn":
        return StandIn(
            self._loss, lambda: self._real().float(), self.shape, torch.float32, self.device
        )

    def view(self, *shape: Any) -> Any:
        if shape != (-1, self.shape[-1]):
            return self._real().view(*shape)
        rows = self.shape[:-1].numel(), self.shape[-1]
        return StandIn(self._loss, lambda: self._real().view(*shape), rows, self.dtype, self.device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._real()[index]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy and len(args) == 2 and are_options(kwargs):
            logits, target = args
            if type(logits) is cls and len(logits.shape) == 2 and type(target) is Tensor:
                if (target.shape, target.dtype, target.device) == (
                    logits.shape[:1],
                    torch.int64,
                    logits.device,
                ):
                    options = {name: kwargs[name] for name in OPTIONS if name in kwargs}
                    return as_stock(logits._loss, logits.dtype, target, **options)
        return func(*(each._real() if type(each) is cls else each for each in args), **kwargs)
