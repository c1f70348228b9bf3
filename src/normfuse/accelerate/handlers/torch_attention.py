"""`nn.MultiheadAttention`, without its transposed copies and on SDPA wherever the call allows."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import attention, marks
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan import costs, overwritten
from normfuse.accelerate.plan.devices import is_supported
from normfuse.accelerate.plan.planning import TOO_SMALL, Plan
from normfuse.accelerate.probe import stock
from normfuse.accelerate.swap import Forward, Handler, Place

_FUSED = Finding(
    "attention", True, "with need_weights, stock is the fastest, except for dropout on the CPU"
)
_FORWARD = stock.forward(nn.MultiheadAttention)
_FUNCTION = stock.function("multi_head_attention_forward")


def _examine(module: nn.Module, place: Place) -> list[Finding]:
    if not isinstance(module, nn.MultiheadAttention):
        return []
    if marks.forward_of(module) is not _FORWARD or F.multi_head_attention_forward is not _FUNCTION:
        return [Finding("attention", False, "it has a forward of its own")]
    return [_FUSED]


def _choose(plan: Plan, original: object) -> Forward | None:
    own = "{}.forward is {} and {}.multi_head_attention_forward is {}"
    return _forward if plan.holds(own, original, _FORWARD, F, _FUNCTION) else None


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = _attention(module, *args, **kwargs)
    if result is NotImplemented:
        return _FORWARD(module, *args, **kwargs)  # type: ignore[operator]
    marks.note(module, _FUSED)
    return result


def _attention(
    module: Any,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Any:
    p = marks.dropout_p(mark := marks.mark_of(module), module.dropout, module.training)
    if not (is_supported(query) and is_supported(key) and is_supported(value)):
        return NotImplemented
    # In eval, stock has a native path.
    if not (module.training or mark.any_size) and query.numel() < costs.NATIVE_ATTENTION:
        marks.note(module, Finding("attention", True, TOO_SMALL, idle=True))
        return NotImplemented
    if not query.ndim == key.ndim == value.ndim:
        return NotImplemented
    if (need_weights and not attention.drops_slowly(query, p)) or query.ndim not in (2, 3):
        return NotImplemented

    def batch_first(x: Tensor) -> Tensor:
        return x[None] if x.ndim == 2 else x if module.batch_first else x.transpose(0, 1)

    (batch, targets, _), keys, values = (batch_first(x).shape for x in (query, key, value))
    sources, heads = keys[1], module.num_heads
    masks = (
        (attn_mask, [(targets, sources), (batch * heads, targets, sources)]),
        (key_padding_mask, [(batch, sources)[3 - query.ndim :]]),
    )
    widths = (query.shape[-1], key.shape[-1], value.shape[-1])
    if (  # stock has the error messages
        widths != (module.embed_dim, module.kdim, module.vdim)
        or not keys[:2] == values[:2] == (batch, sources)
        or 0 in (batch, targets, sources)
        or (is_causal and attn_mask is None)
        or not all(mask is None or _fits(mask, shapes, query) for mask, shapes in masks)
    ):
        return NotImplemented

    # Stock's projections may save a transposed copy.
    safe = {
        id(x): overwritten.safe_to_save(x) for x in {id(x): x for x in (query, key, value)}.values()
    }
    query, key, value = (safe[id(x)] for x in (query, key, value))
    q, k, v = map(batch_first, _projections(module, query, key, value))
    extras = []
    if module.bias_k is not None:
        extras.append((module.bias_k, module.bias_v))
    if module.add_zero_attn:
        extras.append((k.new_zeros(1, 1, k.shape[-1]),) * 2)
    for extra_k, extra_v in extras:
        k = torch.cat([k, extra_k.expand(batch, 1, -1)], 1)
        v = torch.cat([v, extra_v.expand(batch, 1, -1)], 1)
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))

    is_causal = bool(is_causal) and key_padding_mask is None and not need_weights
    mask = None
    if attn_mask is not None and not is_causal:
        mask = _additive(attn_mask, query.dtype)
        mask = mask[None, None] if mask.ndim == 2 else mask.unflatten(0, (batch, heads))
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, query.dtype).reshape(batch, 1, 1, sources)
        mask = padding if mask is None else mask + padding
    if mask is not None and extras:
        mask = F.pad(mask, (0, len(extras)))

    weights = None
    if need_weights:
        result, weights = attention.with_weights(q, k, v, mask, p, None)
        weights = (weights.mean(1) if average_attn_weights else weights).to(result.dtype)
    else:
        result = attention.attend(q, k, v, mask, p, is_causal)
    result = result.transpose(1, 2) if module.batch_first else result.permute(2, 0, 1, 3)
    result = F.linear(result.flatten(2), module.out_proj.weight, module.out_proj.bias)
    if query.ndim == 2:
        return result.view(query.shape), None if weights is None else weights[0]
    return result, weights


def _projections(module: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """q, k and v, with one matrix product for the inputs that are one tensor."""
    packed, bias, size = module.in_proj_weight, module.in_proj_bias, module.embed_dim
    if packed is not None and key is value and query is key:
        return F.linear(query, packed, bias).chunk(3, -1)
    if packed is not None and key is value:
        weights = packed.split([size, 2 * size])
        biases = (None, None) if bias is None else bias.split([size, 2 * size])
        q, kv = map(F.linear, (query, key), weights, biases)
        return q, *kv.chunk(2, -1)
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = separate if packed is None else packed.chunk(3)
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return tuple(map(F.linear, (query, key, value), weights, biases))


def _fits(mask: object, shapes: list[Any], query: Tensor) -> bool:
    plain = type(mask) is Tensor or type(mask) is nn.Parameter
    if not plain or not isinstance(mask, Tensor) or mask.device != query.device:
        return False
    return mask.shape in shapes and mask.dtype in (torch.bool, query.dtype)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)


HANDLER = Handler(_examine, _choose)
