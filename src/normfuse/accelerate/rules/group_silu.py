"""GroupNorm, then SiLU: one kernel, which saves the norm's input alone."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from normfuse.accelerate import swap
from normfuse.accelerate.recognize import group_norms, roles
from normfuse.accelerate.recognize.group_norms import KIND
from normfuse.accelerate.recognize.roles import Callee
from normfuse.accelerate.rewrite.deferred import Deferred, computed
from normfuse.accelerate.rewrite.engine import Frame, Rule
from normfuse.accelerate.rewrite.outline import Outline
from normfuse.accelerate.swap import Finding
from normfuse.runtime.private.modules import is_hooked


@dataclass(eq=False)
class _Grouped(Deferred):
    input: Tensor
    norm: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.input.shape)

    def compute(self) -> Tensor:
        y: Tensor = self.norm(self.input)
        return y


def _on_call(frame: Frame, callee: Callee, x: Any) -> Any:
    if isinstance(x, _Grouped) and callee.role == "silu":
        swap.note(frame.module, KIND)
        swap.note(x.norm, KIND)
        return group_norms.run(x.norm, x.input, "silu")
    norm = callee.function
    if group_norms.is_torchs(norm) and roles.is_plain(norm) and not (callee.args or callee.kwargs):
        return _Grouped(x, norm) if group_norms.takes(norm, x := computed(x)) else None
    return None


def _examine(outline: Outline) -> list[Finding]:
    pairs = [
        (norm, activation)
        for step in outline.steps
        for norm, activation in step.handovers()
        if group_norms.is_torchs(norm) and roles.beneath_wrappers(activation) == "silu"
    ]
    if pairs and all(is_hooked(norm) for norm, _ in pairs):
        return [Finding(KIND, True, "its norm has a hook, so its SiLU runs apart", idle=True)]
    return [Finding(KIND, True, "a SiLU that follows is fused too")] if pairs else []


RULE = Rule((KIND,), on_call=_on_call, examine=_examine)
