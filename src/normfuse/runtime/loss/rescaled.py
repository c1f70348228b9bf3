"""Logits that a model scales or caps before its loss, in the memory of one tensor.

    z = post * tanh(pre * raw)      or      z = pre * raw

z is written over the raw logits, and the slope is worked out from z. The loss of such logits leaves
its backward to this node, which can then write the raw logits' gradient over z.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.runtime import bound
from normfuse.runtime.loss import common
from normfuse.runtime.private import calls
from normfuse.runtime.private import losses as private

_PIECES = 32  # so that the slope takes little memory


class Step(NamedTuple):
    operator: str  # "mul", "div" or "tanh"
    number: float = 1.0


def factors(steps: Sequence[Step]) -> tuple[float, float | None]:
    """The slope at zero, and the cap if there is a `tanh`."""
    gains = [1 / each.number if each.operator == "div" else each.number for each in steps]
    operators = [each.operator for each in steps]
    return math.prod(gains), math.prod(
        gains[operators.index("tanh") :]
    ) if "tanh" in operators else None


def rescaled(raw: Tensor, steps: Sequence[Step], is_spare: bool) -> Tensor:
    """With `is_spare`, nobody else has the raw logits."""
    z: Tensor = Rescale.apply(raw, steps, is_spare)
    if z.grad_fn is not None:
        vars(z.grad_fn).update(result=weakref.ref(z), hooks=private.hooks_of(z))
    return z


def node_of(z: Tensor) -> Any:
    """The node that made these logits, if it can take over a loss's backward."""
    return z.grad_fn if getattr(z.grad_fn, "_forward_cls", None) is Rescale else None


def takes_over(node: Any, *loss: Any) -> bool:
    """Give the node a loss's backward, unless anyone could ask for the gradient of its result."""
    if node is None or node.result() is not None or node.hooks or node.loss is not None:
        return False
    node.loss = loss
    return True


class Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, steps: Sequence[Step], is_spare: bool) -> Tensor:
        z = raw.detach() if is_spare else raw.clone()
        for operator, number in steps:  # one at a time, so that each rounds as in stock
            z = z.tanh_() if operator == "tanh" else getattr(z, f"{operator}_")(number)
        (ctx.scale, ctx.cap), ctx.loss = factors(steps), None
        ctx.save_for_backward(z if ctx.cap else None)
        ctx.set_materialize_grads(False)
        return z

    @staticmethod
    def backward(ctx: Any, dz: Tensor | None) -> Any:
        loss, ctx.loss = ctx.loss, None
        if loss is None:
            return dz if dz is None else dz * _slope(ctx, ctx.saved_tensors[0]), None, None
        call, dy, z, target, normalizer = loss
        private.take_saved(ctx)
        if dz is not None or not private.is_alone(z) or not z.is_contiguous() or calls.observed():
            own, _ = call.backward((dy,), (z, target, normalizer), (True, False))
            return (own if dz is None else own.add_(dz)).mul_(_slope(ctx, z)), None, None
        _over_logits(
            ctx, call, [t.reshape(target.numel(), -1) for t in (dy, z, target, normalizer)]
        )
        return z, None, None


def _over_logits(ctx: Any, call: bound.BoundCall, tensors: list[Tensor]) -> None:
    pieces = zip(*(each.chunk(_PIECES if ctx.cap else 1) for each in tensors), strict=True)
    for dy, z, target, normalizer in pieces:
        slope = _slope(ctx, z)
        common.backward_in_place(call, dy, z, target.view(-1), normalizer)
        z.mul_(slope)


def _slope(ctx: Any, z: Any) -> Any:
    return ctx.scale if ctx.cap is None else (1 - (z / ctx.cap).square()) * ctx.scale
