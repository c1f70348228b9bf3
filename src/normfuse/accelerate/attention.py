"""Attention on tensors of shape [batch, heads, tokens, size], where torch's SDPA falls short."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.accelerate.plan.devices import autocast_dtype, is_supported, on_gpu
from normfuse.runtime import recompute
from normfuse.runtime.activation import activate

# On the CPU, sequences this long on average are worth a call each.
_LONG = 24
# With no larger value in a row of the mask, rounding loses the scores beside it.
_HIDDEN = -100.0


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`, which on the CPU leaves its fused path for dropout."""
    ordinary = query.ndim == 4 and key.shape[:2] == value.shape[:2] and query.numel() * key.numel()
    if drops_slowly(query, dropout_p) and ordinary and not (is_causal and attn_mask is not None):
        if enable_gqa:
            groups = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        if key.shape[:2] == query.shape[:2]:
            if is_causal:
                attn_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_()
            blind = None  # the queries that may see no key, for which SDPA gives zeros
            if attn_mask is not None:
                if attn_mask.dtype == torch.bool:
                    attn_mask = torch.where(attn_mask, 0.0, -math.inf)
                elif low := autocast_dtype(query.device):  # float32's lowest value becomes -inf
                    attn_mask = attn_mask.to(low)
                if (found := attn_mask.amax(-1, keepdim=True) == -math.inf).any():
                    blind, attn_mask = found, attn_mask.masked_fill(found, 0)
            result, _ = with_weights(query, key, value, attn_mask, dropout_p, scale)
            return result if blind is None else result.masked_fill(blind, 0)
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def drops_slowly(query: Tensor, dropout_p: float) -> bool:
    """Whether torch would draw and keep a mask of one float for each pair of tokens."""
    return 0 < dropout_p <= 1 and is_supported(query) and not on_gpu(query.device)


def with_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The result, and the float32 weights after dropout. Backward keeps only those before it.

    `mask` is added to the scores.
    """
    dtype = autocast_dtype(query.device) or query.dtype
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.float() * scale) @ key.float().mT
        if mask is not None:
            scores += mask
        weights = scores.softmax(-1)
        del scores
        weights = activate(weights, None, "identity", dropout_p)
        return recompute.consume(torch.matmul, weights, value.float()).to(dtype), weights


def in_place_of_eager(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *,
    scale: float | None = None,
) -> Tensor:
    """`attend` with a second derivative, which eager code has and SDPA lacks.

    `mask` is added to the scores, and leaves each query a key to see.
    """
    if dropout_p:
        return with_weights(query, key, value, mask, dropout_p, scale)[0]
    result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    if result.requires_grad:
        result = _TwiceDifferentiable.apply(result, scale, query, key, value, mask)
    return result


def hides_a_whole_row(mask: Tensor) -> bool:
    """Whether a query may see no key. Eager code averages them; SDPA's backward does not."""
    return bool((mask.amax(-1) < _HIDDEN).any())


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes a gradient on to SDPA, or under `create_graph`, to the written-out formula."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, scale: float | None, *operands: Any) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.scale = scale
        return result.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return dy, None, None, None, None, None
        # Views tell the operands apart, should two be one tensor.
        operands: list[Any] = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
        query, key, value, mask = operands
        scale = query.shape[-1] ** -0.5 if ctx.scale is None else ctx.scale
        scores = query.float() @ key.float().mT * scale
        result = (scores if mask is None else scores + mask).softmax(-1) @ value.float()
        needed = ctx.needs_input_grad[2:]
        inputs = [each for each, need in zip(operands, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(result, inputs, dy.float(), create_graph=True))
        return None, None, *(next(grads) if need else None for need in needed)


class Packing(NamedTuple):
    """A padded batch's real tokens, laid end to end as one sequence."""

    real: Tensor  # bool [batch, tokens]
    places: Tensor  # of each real token, in the flattened batch
    lengths: list[int]

    @classmethod
    def of(cls, real: Tensor) -> "Packing":
        return cls(real, real.flatten().nonzero().squeeze(1), real.sum(1).tolist())

    def pack(self, padded: Tensor) -> Tensor:
        """[batch, tokens, ...] to [1, real tokens, ...]."""
        return padded.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """The reverse, with zeros for padding."""
        padded = packed.new_zeros(self.real.numel(), *packed.shape[2:])
        padded.index_put_((self.places,), packed.squeeze(0))
        return padded.view(*self.real.shape, *packed.shape[2:])

    def attend(
        self,
        attend: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float,
        scale: float | None,
    ) -> Tensor:
        """Each sequence attends to itself. The result is [1, real tokens, heads, size]."""
        tokens = [each.transpose(1, 2) for each in (query, key, value)]
        lengths = [length for length in self.lengths if length]
        if not on_gpu(query.device) and query.shape[2] >= _LONG * len(lengths):
            results = [
                attend(
                    q.transpose(1, 2),
                    k.transpose(1, 2),
                    v.transpose(1, 2),
                    None,
                    dropout_p,
                    scale=scale,
                )
                for q, k, v in zip(*(each.split(lengths, 1) for each in tokens), strict=True)
            ]
            return torch.cat([result.transpose(1, 2) for result in results], 1)
        query, key, value = (self.unpack(each).transpose(1, 2) for each in tokens)
        seen = self.real | ~self.real.any(1, keepdim=True)  # an empty sequence's result is unused
        mask = query.new_zeros(seen.shape).masked_fill_(~seen, -math.inf)
        result = attend(query, key, value, mask[:, None, None], dropout_p, scale=scale)
        return self.pack(result.transpose(1, 2))
