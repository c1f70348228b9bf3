"""transformers' attention modules, which look their attention function up in a registry."""

import inspect
from typing import Any

from torch import nn

from normfuse.accelerate import foreign, marks
from normfuse.accelerate.handlers import blocks
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.rules import registry
from normfuse.accelerate.swap import Handler, Place


def uses_registry(module: nn.Module) -> bool:
    if not marks.has_python_forward(module):
        return False
    forward = inspect.unwrap(marks.forward_of(module))
    return foreign.ATTENTION_REGISTRY in getattr(getattr(forward, "__code__", None), "co_names", ())


def implementation(module: nn.Module) -> str:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) or "eager"


def eager_function(module: nn.Module) -> Any:
    forward = inspect.unwrap(marks.forward_of(module))
    return getattr(forward, "__globals__", {}).get("eager_attention_forward")


def obstacle(module: nn.Module, place: Place) -> str | None:
    """Why this module's attention function cannot be replaced, if it cannot."""
    if isinstance(rehearsal := blocks.rehearsed(module, place._replace(previous=None), False), str):
        return rehearsal
    if registry.SORT not in rehearsal.sorts:
        return "this version of transformers looks its attention function up in another way"
    name = implementation(module)
    if name != "eager":
        return None if name == "sdpa" else f"it runs {name}, which is left alone"
    standard = registry.is_standard(module, eager_function(module))
    return None if standard else "its eager attention is not the standard one"


def _examine(module: nn.Module, place: Place) -> list[Finding]:
    found = _attention(module, place)
    return [] if found is None else [*found, *blocks.examine(module, place)]


def _attention(module: nn.Module, place: Place) -> list[Finding] | None:
    if not uses_registry(module):
        library, name = type(module).__module__.partition(".")[0], type(module).__name__
        if library in ("transformers", "diffusers") and name.endswith("Attention"):
            if any(hasattr(child, "in_features") for child in module.children()):
                return [Finding("attention", False, "it has attention code of its own")]
        return None
    if reason := obstacle(module, place):
        return [Finding("attention", False, reason)]
    if implementation(module) == "eager":
        return [Finding("attention", True, "it stays eager where its weights may be looked at")]
    if not registry.has_dropout(module):
        return []  # SDPA with no dropout is the fastest already
    if place.on_gpu:
        return [Finding("attention", True, "on a GPU, SDPA's own dropout is fused", idle=True)]
    return [Finding("attention", True, "only its dropout is fused, on the CPU")]


HANDLER = Handler(_examine, blocks.choose)
