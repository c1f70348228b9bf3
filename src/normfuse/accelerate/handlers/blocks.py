"""Modules with children: their forward runs rewritten, and a `Sequential`'s by the same rules."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from normfuse.accelerate import swap
from normfuse.accelerate.plan import devices, limits
from normfuse.accelerate.probe import stock
from normfuse.accelerate.recognize import norms, roles
from normfuse.accelerate.rewrite import calls, links, outline
from normfuse.accelerate.rewrite.deferred import computed
from normfuse.accelerate.rewrite.engine import Frame
from normfuse.accelerate.rewrite.outline import Outline, Step
from normfuse.accelerate.rules import REWRITER, in_place
from normfuse.accelerate.swap import Finding, Place

_SEQUENTIAL = stock.forward(nn.Sequential)


def rewritten(module: nn.Module) -> Any:
    """The rewritten form of the forward that the class has now, or None."""
    original = swap.original_class(module)
    if original.forward is _SEQUENTIAL:
        return _sequential
    return REWRITER.function(original, original.forward)


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else kwargs.get("hidden_states")
    # Norms are fused at any size, so they need their protection at any size.
    idle = limits.is_small(module, x) or devices.lacks_kernels(x)
    if idle and in_place.KIND not in module.__dict__[swap.MARK]:
        return NotImplemented
    function = rewritten(module)
    return NotImplemented if function is None else function(module, *args, **kwargs)


def _sequential(module: Any, input: Any) -> Any:
    frame = Frame(REWRITER, module)
    for child in module:
        input = calls.call(frame, links.STRAIGHT, child, input)
    return computed(input)


def steps(module: nn.Module) -> Sequence[Step] | str:
    """The module's sites, or why its forward cannot be rewritten."""
    original = swap.original_class(module)
    if original.forward is _SEQUENTIAL and isinstance(module, nn.Sequential):
        return [Step(calls.call, list(module))]
    if original.forward is nn.Module.forward or next(module.children(), None) is None:
        return []
    body = REWRITER.body(original, original.forward)
    return body if isinstance(body, str) else list(outline.steps(REWRITER, module, body))


def _known_steps(module: nn.Module) -> Sequence[Step]:
    found = steps(module)
    return [] if isinstance(found, str) else found


def examine(module: nn.Module, place: Place) -> list[Finding]:
    found = steps(module)
    if not isinstance(found, str):
        whole = Outline(module, found, place.previous, _known_steps)
        return [each for rule in REWRITER.rules if rule.examine for each in rule.examine(whole)]
    # Only the children can tell what was missed.
    children = list(module.children())
    cast = {roles.beneath_wrappers(child) for child in children}
    kinds = {
        "residual": len(children) > 1 and any(map(norms.takes_sums, children)),
        "mlp": "linear" in cast and not cast.isdisjoint(roles.GATES),
    }
    return [Finding(kind, False, found) for kind, likely in kinds.items() if likely]


HANDLER = swap.Handler(examine, forward, notes_for_itself=True)
