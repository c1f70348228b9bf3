"""transformers' encoder layers, which know two things that the attention inside them does not.

    attention   its weights are thrown away, so eager attention may run on SDPA
    unpad       which tokens are padding, so the whole layer may skip them

Each layer packs and unpacks for itself, so hooks on layers, returned hidden states and gradient
checkpointing all see the usual shapes.
"""

import inspect
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.accelerate import hf_attention, probing, swap
from normfuse.accelerate.attention import Packing
from normfuse.accelerate.hf_attention import KEYWORD, Errand
from normfuse.accelerate.probing import Declined, distance, noise
from normfuse.accelerate.swap import Finding, served
from normfuse.runtime.private.modules import hooks_of, unhooked_copy

ZEROS_ONLY = "zeros"  # in place of "unpad": stock's work, with the same zeros for padding
_MOST_PARAMETERS = 1 << 26

_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, str]] = weakref.WeakKeyDictionary()


def _examine(module: nn.Module, parent: nn.Module | None) -> list[Finding]:
    if not isinstance(parent, nn.ModuleList) or hf_attention.uses_registry(module):
        return []
    attentions = [each for each in module.modules() if hf_attention.uses_registry(each)]
    names = list(inspect.signature(swap.original_class(module).forward).parameters)
    if not attentions or names[1:3] != ["hidden_states", "attention_mask"]:
        return []
    reason = next(filter(None, map(hf_attention.obstacle, attentions)), "")
    findings = []
    if not reason and hf_attention.implementation(attentions[0]) == "eager":
        findings.append(Finding("attention", True, "it tells its attention to skip the weights"))
    if any(getattr(each, "is_causal", False) for each in attentions):
        reason = reason or "it is a decoder's"
    # Probing for unpad is left until it is asked for: see `confirm`.
    return [*findings, Finding("unpad", not reason, reason)]


def confirm(layer: nn.Module, kind: str) -> str:
    """Why the layer, as it now is, cannot do this kind of work, or ""."""
    verdicts = _verdicts.setdefault(layer, {})
    key = (kind, *map(swap.original_class, layer.modules()))
    if key not in verdicts:
        verdicts[key] = probing.isolated(lambda: _probe(layer, kind))
    return verdicts[key]


def _probe(layer: nn.Module, kind: str) -> str:
    """Compare a copy with random weights, run both ways, on left, right and scattered padding."""
    if sum(parameter.numel() for parameter in layer.parameters()) > _MOST_PARAMETERS:
        raise Declined("it is too large to probe")
    twin = _skeleton(layer).eval()
    config = next(each for each in twin.modules() if hf_attention.uses_registry(each)).config
    rows = ("1111111", "0011111", "1110000", "1010110")
    real = torch.tensor([[digit == "1" for digit in row] for row in rows])
    x, mask = noise(*real.shape, config.hidden_size), torch.where(real, 0.0, -1e30)  # type: ignore[union-attr, arg-type]
    mask = mask[:, None, None].expand(-1, 1, real.shape[1], -1)
    packing = Packing.of(real)
    errand = Errand(packing if kind == "unpad" else None)
    with torch.no_grad():
        expected = twin(x, mask)
        if not isinstance(expected, Tensor):
            raise Declined("it returns more than its hidden states")
        arguments = (packing.pack(x), None) if kind == "unpad" else (x, mask)
        got = twin(*arguments, **{KEYWORD: errand})
    got = got if kind == "unpad" else packing.pack(got)
    if errand.calls != 1 or distance(got, packing.pack(expected)) > 1e-5:
        raise Declined("it mixes tokens other than by plain attention")
    return ""


def _skeleton(module: nn.Module) -> nn.Module:
    """An unhooked float32 copy on the CPU, whose random weights take almost no memory."""
    twin = unhooked_copy(module)
    swap.undo(twin)
    if hf_attention.uses_registry(twin):
        swap.apply(twin, "hf_attention", ("attention",))
    for name, child in module.named_children():
        setattr(twin, name, _skeleton(child))
    for seed, (name, value) in enumerate(module.named_parameters(recurse=False)):
        values = noise(sum(value.shape) + 1, seed=seed + value.numel())
        values = values * (value.shape[-1] ** -0.5 if value.ndim > 1 else 0.5)
        setattr(twin, name, nn.Parameter(values.as_strided(value.shape, (1,) * value.ndim), False))
    return twin


def _forward(
    layer: nn.Module,
    /,
    hidden_states: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    kinds, stock = swap.kinds_of(layer), swap.original_class(layer).forward
    if ZEROS_ONLY in kinds or not served(hidden_states):
        return _recorded(layer, hidden_states, attention_mask, *args, **kwargs)
    inside = list(layer.modules())[1:]
    attentions = [each for each in inside if swap.handler_of(each) == "hf_attention"]
    if not attentions or _looked_into(inside, attentions, kwargs):
        return _recorded(layer, hidden_states, attention_mask, *args, **kwargs)

    others = [*args, *(value for name, value in kwargs.items() if name != "position_ids")]
    alone = all(value is None or isinstance(value, (bool, int)) for value in others)
    if "unpad" in kinds and alone and not confirm(layer, "unpad"):
        real, only_padding = _real_tokens(hidden_states, attention_mask)
        packing = None if real is None or not only_padding else Packing.of(real)
        if packing is not None and 0 < len(packing.places) < packing.real.numel():
            errand, options = Errand(packing, frozenset(kwargs)), dict(kwargs)
            if (positions := kwargs.get("position_ids")) is not None:
                options["position_ids"] = packing.pack(positions.expand(packing.real.shape))
            result = stock(
                layer, packing.pack(hidden_states), None, *args, **options, **{KEYWORD: errand}
            )
            if errand.calls == 1:
                return packing.unpack(result)

    eager = hf_attention.implementation(attentions[0]) == "eager"
    if "attention" in kinds and eager and not confirm(layer, "attention"):
        kwargs[KEYWORD] = Errand()
    elif "unpad" not in kinds:
        return NotImplemented
    result = stock(layer, hidden_states, attention_mask, *args, **kwargs)
    return _zeroed(result, attention_mask) if "unpad" in kinds else result


def _recorded(
    layer: nn.Module,
    /,
    hidden_states: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stock's work. With unpad, padding is zero all the same."""
    kinds = layer.__dict__[swap.MARK]
    if "unpad" not in kinds and ZEROS_ONLY not in kinds:
        return NotImplemented
    result = swap.original_class(layer).forward(
        layer, hidden_states, attention_mask, *args, **kwargs
    )
    return _zeroed(result, attention_mask)


def _looked_into(inside: list[nn.Module], attentions: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether anyone expects the attention's weights, or the usual shapes within the layer."""
    config = getattr(attentions[0], "config", None)
    if kwargs.get("output_attentions", getattr(config, "output_attentions", False)):
        return True
    # transformers leaves its own recording hooks in place, but they act only when asked to.
    hooks = [hook for module in inside for hook in hooks_of(module)]
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _real_tokens(hidden_states: Tensor, mask: object) -> tuple[Tensor | None, Any]:
    """Which tokens are seen, and whether the mask, [batch, 1, queries, keys], says only that."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or hidden_states.ndim != 3:
        return None, False
    if (mask.shape[0], mask.shape[3]) != hidden_states.shape[:2] or mask.requires_grad:
        return None, False
    first = mask[:, :1, :1]
    only_padding = (mask == first).all()
    if mask.dtype == torch.bool:
        return first[:, 0, 0], only_padding
    real = first == 0
    return real[:, 0, 0], only_padding & (real | (first <= -10000)).all()


def _zeroed(result: Any, mask: object) -> Any:
    real, only_padding = _real_tokens(result, mask) if isinstance(result, Tensor) else (None, False)
    return result if real is None else result.masked_fill((~real & only_padding)[..., None], 0)


HANDLER = swap.Handler(_examine, _forward, _recorded)
