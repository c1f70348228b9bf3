"""A factor on a branch waits for the addition: DiT's gate, or LayerScale inline or as a child."""

from typing import Any

import torch
from torch import Tensor, nn

from normfuse.accelerate import swap
from normfuse.accelerate.probe import probing, stock
from normfuse.accelerate.probe.audit import Audit
from normfuse.accelerate.probe.probing import Declined
from normfuse.accelerate.probe.spying import Memo, Spy
from normfuse.accelerate.recognize import roles
from normfuse.accelerate.recognize.roles import Callee
from normfuse.accelerate.rewrite.calls import is_operand
from normfuse.accelerate.rewrite.deferred import Deferred, computed
from normfuse.accelerate.rewrite.engine import Frame, Rule
from normfuse.accelerate.rules import sums
from normfuse.accelerate.rules.sums import Scaled
from normfuse.runtime.private.modules import is_leaf

_layer_scales = Memo[tuple[str]]()


def _is_plain(x: object) -> bool:
    return type(x) is nn.Parameter or swap.served(x)


def _on_product(frame: Frame, left: Any, right: Any) -> Scaled | None:
    if not all(isinstance(each, Deferred) or _is_plain(each) for each in (left, right)):
        return None
    for x, scale, scale_first in ((right, left, True), (left, right, False)):
        if is_operand(frame, x) and torch.Size(scale.shape).numel() < torch.Size(x.shape).numel():
            return _scaled(frame, x, computed(scale), scale_first)
    return None


def _scaled(frame: Frame, x: Any, scale: Tensor, scale_first: bool) -> Scaled | None:
    branch = sums.as_branch(frame, x)
    scale = scale.view_as(scale) if type(scale) is nn.Parameter else scale
    fits = sums.spreads(scale, branch.shape, branch.input.device) and swap.in_order(scale)
    return Scaled(branch, scale, scale_first) if fits else None


def _on_call(frame: Frame, callee: Callee, x: Any) -> Scaled | None:
    child = callee.function
    if callee.role != "other" or callee.args or callee.kwargs or not isinstance(child, nn.Module):
        return None
    forward = type(child).forward
    if swap.handler_of(child) or not is_leaf(child) or stock.is_torchs(forward):
        return None
    found, attributes = _layer_scales.get(child, forward, None, _probe)
    if isinstance(found, str) or not roles.is_plain(child):
        return None
    scale = attributes[found[0]]
    return _scaled(frame, x, scale, False) if _is_plain(scale) else None


def _probe(spy: Spy, call: None) -> tuple[str]:
    """The name of the tensor, if the forward is its input times that and nothing else."""
    x, scale, names = probing.noise(3, 8), probing.noise(8, seed=1), list[str]()

    def substitute(path: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise Declined(f"it reads {path}")
        names.append(path)
        return scale

    audit = Audit(frozenset(["mul"]))
    forward = spy.method(audit, substitute)
    with probing.unchanged(x, scale), audit:
        y = forward(x)
    if len(names) != 1 or audit.numbers or not torch.equal(y, x * scale):
        raise Declined("it is no LayerScale")
    return (names[0],)


RULE = Rule(("residual",), on_call=_on_call, on_product=_on_product)
