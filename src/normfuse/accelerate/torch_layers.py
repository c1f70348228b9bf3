"""`nn.TransformerEncoderLayer` and `nn.TransformerDecoderLayer`, post-norm and pre-norm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import fusions, roles, swap
from normfuse.accelerate.swap import Finding, served
from normfuse.accelerate.torch_attention import additive
from normfuse.runtime import activation

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_METHODS = ("forward", "_sa_block", "_mha_block", "_ff_block")
_FUNCTIONS: dict[Any, str] = {F.relu: "relu", F.gelu: "gelu"}

# Gives a branch's result, and a bias that is yet to be added to it.
Branch = Callable[[Tensor], tuple[Tensor, Tensor | None]]


def _examine(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    for base in _LAYERS:
        if not isinstance(module, base):
            continue
        original = swap.original_class(module)
        for name in _METHODS:
            own = getattr(original, name, None) is not getattr(base, name, None)
            if own or name in vars(module):
                return [Finding("residual", False, f"it has its own {name}")]
        if _function(module) is None:
            return [Finding("residual", True), Finding("mlp", False, "it has no GELU or ReLU")]
        return [Finding("residual", True), Finding("mlp", True)]
    return []


def _function(layer: Any) -> str | None:
    if not isinstance(layer.activation, nn.Module):
        return _FUNCTIONS.get(layer.activation)
    role = roles.role(layer.activation)
    return role if role in ("relu", *roles.GELUS.values()) else None


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    encodes = isinstance(layer, nn.TransformerEncoderLayer)
    return (_encode if encodes else _decode)(layer, *args, **kwargs)


def _encode(
    layer: Any,
    /,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Any:
    if not fusions.block_pays(layer, src) or _runs_natively(layer, src):
        return NotImplemented
    # Whatever stands in `self_attn` is given the masks that stock's encoder layer gives it.
    mask, padding = (
        m if m is None else additive(m, src.dtype) for m in (src_mask, src_key_padding_mask)
    )
    branches = [_attention(layer.self_attn, None, mask, padding, is_causal)]
    return _run(layer, src, branches, (layer.dropout1, layer.dropout2), (layer.norm1, layer.norm2))


def _decode(
    layer: Any,
    /,
    tgt: Tensor,
    memory: Tensor,
    tgt_mask: Tensor | None = None,
    memory_mask: Tensor | None = None,
    tgt_key_padding_mask: Tensor | None = None,
    memory_key_padding_mask: Tensor | None = None,
    tgt_is_causal: bool = False,
    memory_is_causal: bool = False,
) -> Any:
    if not fusions.block_pays(layer, tgt):
        return NotImplemented
    branches = [
        _attention(layer.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
        _attention(
            layer.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        ),
    ]
    dropouts = (layer.dropout1, layer.dropout2, layer.dropout3)
    return _run(layer, tgt, branches, dropouts, (layer.norm1, layer.norm2, layer.norm3))


def _runs_natively(layer: Any, src: Tensor) -> bool:
    """Whether stock is likely to run the whole layer as one native call, which is left to it."""
    if layer.training or src.ndim != 3 or not getattr(layer.self_attn, "batch_first", False):
        return False
    needs_gradient = src.requires_grad or any(p.requires_grad for p in layer.parameters())
    return (
        not (torch.is_grad_enabled() and needs_gradient)
        and torch.backends.mha.get_fastpath_enabled()
        and isinstance(layer.norm1, nn.LayerNorm)
    )


def _attention(
    module: nn.Module, memory: Tensor | None, mask: Any, padding: Any, is_causal: bool
) -> Branch:
    def branch(x: Tensor) -> tuple[Tensor, None]:
        source = x if memory is None else memory
        options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
        return module(x, source, source, need_weights=False, **options)[0], None

    return branch


def _feed_forward(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    first, second, dropout = layer.linear1, layer.linear2, layer.dropout
    function = _function(layer) if "mlp" in swap.kinds_of(layer) else None
    hidden = None
    if function and roles.role(first) == "linear" and roles.role(dropout) == "dropout":
        p = roles.dropout_p(dropout)
        if served(x) and fusions.activation_pays(x, first.weight.shape[0], function, p):
            hidden = fusions.linear_activation(x, first, function, p)
    if hidden is None:
        hidden = dropout(layer.activation(first(x)))
    if roles.role(second) == "linear" and served(hidden):
        return activation.linear(hidden, second.weight, None), second.bias
    return second(hidden), None


def _run(
    layer: Any, x: Tensor, branches: list[Branch], dropouts: Sequence[Any], norms: Sequence[Any]
) -> Tensor:
    branches.append(lambda x: _feed_forward(layer, x))
    fuses = "residual" in swap.kinds_of(layer)
    pre_norm = layer.norm_first
    # After each addition comes its own norm, or before the next branch, that one's.
    normalized = norms[0](x) if pre_norm else x
    following = (*norms[1:], None) if pre_norm else norms
    for branch, dropout, norm in zip(branches, dropouts, following, strict=True):
        result, bias = branch(normalized)
        plain = fuses and served(result) and served(x) and roles.role(dropout) == "dropout"
        p = roles.dropout_p(dropout) if plain else 0.0
        if plain and norm is not None and roles.role(norm) == "norm":
            fused = fusions.add_norm(result, bias, p, x, norm, return_sum=pre_norm)
            normalized, x = fused if pre_norm else (fused, fused)
            continue
        if plain and fusions.activation_pays(result, result.shape[-1], "identity", p):
            x = x + activation.activate(result, bias, "identity", p)
        else:
            x = x + dropout(result if bias is None else result + bias.to(result.dtype))
        if norm is not None:
            normalized = norm(x)
            x = x if pre_norm else normalized
    return x


HANDLER = swap.Handler(_examine, _forward)
