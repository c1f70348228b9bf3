"""Linear, activation, dropout, linear.

Bias, activation and dropout run as one kernel. The second linear layer saves that kernel's input
and recomputes its own, also where it belongs to another module.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import nn

from normfuse.accelerate import swap
from normfuse.accelerate.recognize import roles
from normfuse.accelerate.recognize.roles import GATES, GELUS, Callee
from normfuse.accelerate.rewrite import calls, links
from normfuse.accelerate.rewrite.deferred import computed
from normfuse.accelerate.rewrite.engine import Frame, Rule
from normfuse.accelerate.rewrite.outline import Outline, Step
from normfuse.accelerate.rules.branch import GATED, Branch, activated
from normfuse.accelerate.swap import Finding
from normfuse.runtime import activation
from normfuse.runtime.private.calls import UnobservingMode
from normfuse.runtime.private.modules import is_compiled, is_hooked, registered

_LETTERS = {"linear": "L", "dropout": "D", "identity": "", "relu": "R"}
_LETTERS |= dict.fromkeys(GELUS.values(), "G") | {"silu": "a"}
_GATING = ("silu", *GELUS.values())  # a sigmoid mostly gates with a broadcast, outside any MLP
_ACTIVATION = re.compile("(?i)[erig]lu|swish|mish|activation")


def _on_call(frame: Frame, callee: Callee, x: Any) -> Any:
    role = callee.role
    if role == "relu" or role in GATES:
        if isinstance(x, Branch) and x.linear and not x.written:
            return x.then(callee, function=role)
        x = computed(x)
        if callee.in_place:
            calls.announce(frame, callee, x)
        if role == "relu":
            # The kernel would save x, which stock leaves free to change. A dropout after stock's
            # ReLU can still be fused, and saves nothing more than the ReLU does.
            activated[result := callee.function(x, *callee.args, **callee.kwargs)] = False
            return result
        return None if callee.in_place else Branch(frame, x).then(callee, function=role)
    if role == "other" and isinstance(child := callee.function, nn.Module):
        if is_compiled(child) or not swap.reaches_forward(child):
            return None
        inner = roles.beneath_wrappers(child)
        if inner in ("relu", *GELUS.values()) or (
            inner in ("linear", "dropout") and _follows_activation(child, computed(x))
        ):
            calls.announce(frame, callee, x := computed(x))
            with _Inside(frame):
                return child(x, *callee.args, **callee.kwargs)
    return None


def _follows_activation(child: nn.Module, x: Any) -> bool:
    # For an adapter's thin product alone, a gated product is too costly to compute again.
    return x in activated and not (activated[x] is GATED and "base_layer" in registered(child))


class _Inside(UnobservingMode):
    """Fuses the function that a child calls, where the child has hooks or an adapter to run."""

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self._frame = frame

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and func in (F.gelu, F.relu, F.dropout):
            return calls.call(self._frame, links.NOWHERE, func, *args, **kwargs or {})
        if func is F.linear and len(args) == 3 and args[0] in activated:
            x, weight, bias = args
            if roles.are_plain(weight, bias) and weight.ndim == 2:
                swap.note(self._frame.module, "mlp")
                # A view, as stock saves, outlasts a hook that empties the parameter.
                return activation.linear(x, weight.view_as(weight), bias)
        return func(*args, **kwargs or {})


def _letters(steps: Sequence[Step]) -> tuple[str, list[Any]]:
    """A letter for each callee, and the callees. "g" is an activation that gates a product."""
    found = []
    for step in steps:
        for callee in step.callees if step.function is calls.call else ():
            role = roles.beneath_wrappers(callee)
            name = getattr(callee, "__name__", type(callee).__name__)
            letter = _LETTERS.get(role, "a" if _ACTIVATION.search(name) else "x")
            if letter:
                gates = role in _GATING and step.goes_to(calls.multiply)
                found.append(("g" if gates else letter, callee))
    return "".join(letter for letter, _ in found), [callee for _, callee in found]


def _activated_widths(outline: Outline, module: object) -> Sequence[object]:
    """What width a module's result may have, if it ends with a linear layer and an activation."""
    letters, callees = _letters(outline.of(module)) if isinstance(module, nn.Module) else ("", [])
    found = re.search("L(G|gL?)D?$", letters)
    width = found and getattr(callees[found.start()], "out_features", None)
    return () if not width else (width, width / 2) if "g" in letters else (width,)


def _has_matrices(module: nn.Module) -> bool:
    """False for a gated norm, whose code looks the same."""
    layers = any("in_features" in vars(each) for each in module.modules())
    return layers or any(len(getattr(p, "ds_shape", p.shape)) > 1 for p in module.parameters())


def _examine(outline: Outline) -> list[Finding]:
    letters, callees = _letters(outline.steps)
    if re.search("[Lxa]G", letters):
        return [Finding("mlp", True)]
    if "LRD" in letters:
        return [Finding("mlp", True, not_on_gpu="on a GPU, ReLU and dropout are left to torch")]
    if "g" in letters and _has_matrices(outline.module):
        gate = callees[letters.index("g")]
        if isinstance(gate, nn.Module) and is_hooked(gate):
            return [Finding("mlp", True, "its activation has a hook, so it is called", idle=True)]
        return [Finding("mlp", True)]
    for found in re.finditer("(^|[xa])D?L", letters):
        before = callees[found.start()] if found[1] else outline.previous
        width = getattr(callees[found.end() - 1], "in_features", None)
        if width in _activated_widths(outline, before):
            return [Finding("mlp", True)]
    if other := re.search("L+([aR])D?L", letters):
        callee = callees[other.start(1)]
        name = getattr(callee, "__name__", type(callee).__name__)
        return [Finding("mlp", False, f"it has {name}, with no gate that a kernel takes")]
    return []


RULE = Rule(("mlp",), on_call=_on_call, examine=_examine)
