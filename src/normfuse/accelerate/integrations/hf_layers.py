"""transformers' encoder layers, which know two things that the attention inside them does not.

    attention   its weights are thrown away, so eager attention may run on SDPA
    unpad       which tokens are padding, so the whole layer may skip them

Each layer packs and unpacks for itself, so hooks on layers, returned hidden states and gradient
checkpointing all see the usual shapes.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.accelerate import marks
from normfuse.accelerate.attention import Packing
from normfuse.accelerate.handlers import blocks
from normfuse.accelerate.integrations import hf_attention, layer_probe
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan import costs
from normfuse.accelerate.plan.devices import is_supported
from normfuse.accelerate.plan.planning import TOO_SMALL, Plan
from normfuse.accelerate.probe import running
from normfuse.accelerate.rules.registry import KEYWORD, Request
from normfuse.accelerate.swap import Forward, Handler, Place
from normfuse.runtime.private.modules import hooks_of

_ATTENTION, _UNPAD = Finding("attention", True), Finding("unpad", True)
_ARGUMENTS = ("hidden_states", "attention_mask")
_POSITIONS = ("position_ids", layer_probe.TABLES)


def _examine(module: nn.Module, place: Place) -> list[Finding]:
    if not isinstance(place.parent, nn.ModuleList) or hf_attention.uses_registry(module):
        return []
    names = tuple(inspect.signature(marks.forward_of(module)).parameters)
    inside = module.modules() if names[1:3] == _ARGUMENTS else ()
    if not (attentions := [each for each in inside if hf_attention.uses_registry(each)]):
        return []
    reason = next(filter(None, (hf_attention.obstacle(each, place) for each in attentions)), "")
    findings = blocks.examine(module, place)
    # The probes for these two are left until they are asked for: see `layer_probe.obstacle`.
    if not reason and hf_attention.implementation(attentions[0]) == "eager":
        findings.append(Finding("attention", True))
    if not any(getattr(each, "is_causal", False) for each in attentions):
        findings.append(Finding("unpad", not reason, reason))
    return findings


def _arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
    hidden_states = args[0] if args else kwargs.get("hidden_states")
    return hidden_states, args[1] if len(args) > 1 else kwargs.get("attention_mask")


def _choose(plan: Plan, original: Any) -> Forward | None:
    forward = blocks.choose(plan, original)
    if not (plan.wants("unpad") or plan.wants("attention")):
        return forward
    return functools.partial(_forward, forward or original.forward)


def _forward(run: Forward, layer: nn.Module, /, *args: object, **kwargs: object) -> Any:
    kinds, (x, mask) = marks.mark_of(layer), _arguments(args, kwargs)
    unpads = "unpad" in kinds
    if not unpads and not (
        is_supported(x) and (kinds.any_size or x.numel() >= costs.LAYER_PROBE[layer.training])
    ):
        marks.note(layer, Finding("attention", True, TOO_SMALL, idle=True))
        return run(layer, *args, **kwargs)

    inside = list(layer.modules())[1:]
    attentions = [each for each in inside if marks.handler_of(each) == "hf_attention"]
    attentions = [each for each in attentions if hf_attention.uses_registry(each)]
    listening = attentions and all({"attention", "unpad"} & {*marks.mark_of(m)} for m in attentions)
    if is_supported(x) and listening and not _looked_into(inside, attentions, kwargs):
        if unpads and (result := _unpadded(run, layer, x, mask, args[2:], kwargs)) is not None:
            return result
        if "attention" in kinds and hf_attention.implementation(attentions[0]) == "eager":
            if not layer_probe.obstacle(layer, "attention"):
                marks.note(layer, _ATTENTION)
                kwargs[KEYWORD] = Request()
    result = run(layer, *args, **kwargs)
    return _zeroed(result, mask) if unpads else result


def _unpadded(
    run: Forward, layer: nn.Module, x: Tensor, mask: Any, args: Any, kwargs: Any
) -> Tensor | None:
    """The layer's result from the real tokens alone, if there is padding and nothing needs it."""
    if running.is_capturing():  # a graph has fixed shapes, and cannot count the tokens
        return None
    options = {name: value for name, value in kwargs.items() if name not in _ARGUMENTS}
    others = [*args, *(value for name, value in options.items() if name not in _POSITIONS)]
    if not all(value is None or isinstance(value, (bool, int)) for value in others):
        return None
    real, only_padding, windowed = _real_tokens(x, mask)
    if real is None or not (only_padding or windowed):
        return None
    tables = options.get(layer_probe.TABLES)
    if tables is not None and not _are_tables(tables, real):
        return None
    packing = Packing.of(real)
    if not 0 < len(packing.places) < real.numel() or layer_probe.obstacle(layer, "unpad"):
        return None
    if (positions := options.get("position_ids")) is not None:
        options["position_ids"] = packing.pack(positions.expand(real.shape))
    if tables is not None:
        options[layer_probe.TABLES] = layer_probe.packed_tables(packing, tables)
    request = Request(packing, mask, frozenset(options), windowed=not only_padding)
    result = run(layer, packing.pack(x), None, *args, **options, **{KEYWORD: request})
    if request.calls != 1:
        raise RuntimeError(
            f"normfuse: {type(layer).__name__} ran its attention {request.calls} times, "
            "expected once; accelerate it without unpad"
        )
    marks.note(layer, _UNPAD, _ATTENTION)
    return packing.unpack(result)


def _are_tables(tables: object, real: Tensor) -> bool:
    """Whether they are rotary tables, with a row for each token."""
    shapes = (real.shape, (1, real.shape[1]))
    return type(tables) is tuple and all(is_supported(t) and t.shape[:-1] in shapes for t in tables)


def _unfused(run: Forward, layer: nn.Module, /, *args: object, **kwargs: object) -> Any:
    """Stock's work. With unpad, padding is zero all the same."""
    result = run(layer, *args, **kwargs)
    return (
        with_zeros(layer, args, kwargs, result) if "unpad" in layer.__dict__[marks.MARK] else result
    )


def with_zeros(layer: nn.Module, args: object, kwargs: object, result: object) -> Any:
    """Stock's result with zeros for padding. It has the signature of a forward hook."""
    return _zeroed(result, _arguments(args, kwargs)[1])


def _looked_into(inside: list[nn.Module], attentions: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether anyone expects the attention's weights, or the usual shapes within the layer."""
    config = getattr(attentions[0], "config", None)
    if kwargs.get("output_attentions", getattr(config, "output_attentions", False)):
        return True
    # transformers leaves its own recording hooks in place, but they act only when asked to.
    hooks = [hook for module in inside for hook in hooks_of(module)]
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _real_tokens(hidden_states: Tensor, mask: object) -> tuple[Tensor | None, Any, Any]:
    """From a mask, [batch, 1, queries, keys]: which tokens are seen.

    Then whether it says only that, and whether it says only that and a sliding window.
    """
    if not isinstance(mask, Tensor) or mask.ndim != 4 or hidden_states.ndim != 3:
        return None, False, False
    if (mask.shape[0], mask.shape[3]) != hidden_states.shape[:2] or mask.requires_grad:
        return None, False, False
    boolean = mask.dtype == torch.bool
    seen = mask if boolean else mask == 0
    plain = True if boolean else (seen | (mask <= -10000)).all()
    if mask.shape[2] != mask.shape[3]:
        return seen[:, 0, 0], (seen == seen[:, :1, :1]).all() & plain, False
    real = seen[:, 0].diagonal(0, 1, 2)
    places = torch.arange(mask.shape[3], device=mask.device)
    distances = (places[:, None] - places).abs()
    near = distances <= (distances * seen.any(0).any(0)).max()
    keys = real[:, None, None]
    return real, (seen == keys).all() & plain, (seen == keys & near).all() & plain


def _zeroed(result: object, mask: object) -> Any:
    if not isinstance(result, Tensor):
        return result
    real, only_padding, windowed = _real_tokens(result, mask)
    if real is None:
        return result
    return result.masked_fill((~real & (only_padding | windowed))[..., None], 0)


HANDLER = Handler(_examine, _choose, _unfused)
