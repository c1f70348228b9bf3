"""transformers' attention modules, which look their attention function up in a registry."""

import inspect
from typing import Any

from torch import nn

from normfuse.accelerate import swap
from normfuse.accelerate.handlers import blocks
from normfuse.accelerate.rules import registry
from normfuse.accelerate.swap import Finding, Place

_OWN_KINDS = {"attention", "unpad"}


def uses_registry(module: nn.Module) -> bool:
    forward = inspect.unwrap(swap.original_class(module).forward)
    return registry.NAME in getattr(getattr(forward, "__code__", None), "co_names", ())


def implementation(module: nn.Module) -> str:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) or "eager"


def eager_function(module: nn.Module) -> Any:
    forward = inspect.unwrap(swap.original_class(module).forward)
    return getattr(forward, "__globals__", {}).get("eager_attention_forward")


def obstacle(module: nn.Module) -> str | None:
    """Why this module's attention function cannot be replaced, if it cannot."""
    steps = blocks.steps(module)
    if isinstance(steps, str):
        return steps
    if not any(step.function is registry.attend for step in steps):
        return "this version of transformers looks its attention function up in another way"
    name = implementation(module)
    if name != "eager":
        return None if name == "sdpa" else f"it runs {name}, which is left alone"
    standard = registry.is_standard(module, eager_function(module))
    return None if standard else "its eager attention is not the standard one"


def _examine(module: nn.Module, place: Place) -> list[Finding]:
    found = _attention(module)
    return [found, *blocks.examine(module, place)] if found else []


def _attention(module: nn.Module) -> Finding | None:
    if not uses_registry(module):
        library, name = type(module).__module__.partition(".")[0], type(module).__name__
        if library in ("transformers", "diffusers") and name.endswith("Attention"):
            if any(hasattr(child, "in_features") for child in module.children()):
                return Finding("attention", False, "it has attention code of its own")
        return None
    if reason := obstacle(module):
        return Finding("attention", False, reason)
    if implementation(module) == "eager":
        return Finding("attention", True, "it stays eager where its weights may be looked at")
    if not registry.has_dropout(module):
        return Finding("attention", False, "it runs SDPA with no dropout, which is the fastest")
    note, on_gpu = "only its dropout is fused, on the CPU", "on a GPU, SDPA's own dropout is fused"
    return Finding("attention", True, note, not_on_gpu=on_gpu)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    kinds = module.__dict__[swap.MARK]
    drops = "attention" in kinds and (module.training or type(kinds) is swap.Verified)
    if drops or registry.KEYWORD in kwargs:
        forward = blocks.rewritten(module)
        return NotImplemented if forward is None else forward(module, *args, **kwargs)
    if _OWN_KINDS.issuperset(kinds):
        return NotImplemented
    return blocks.forward(module, *args, **kwargs)


HANDLER = swap.Handler(_examine, _forward, notes_for_itself=True)
