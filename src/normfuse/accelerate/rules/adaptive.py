"""`norm(x) * (1 + scale) + shift` and `sigmoid(scale) * norm(x) + shift`, each as one kernel.

The norm has no parameters of its own. An addition before it joins the same kernel.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normfuse.accelerate import swap
from normfuse.accelerate.plan import overwritten
from normfuse.accelerate.recognize import norms, roles
from normfuse.accelerate.recognize.roles import Callee
from normfuse.accelerate.rewrite import calls, flow
from normfuse.accelerate.rewrite.deferred import Deferred, computed, taken
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewrite.outline import Outline, Step
from normfuse.accelerate.rules.branch import Branch
from normfuse.accelerate.rules.normed import Normed
from normfuse.accelerate.rules.sums import Sum, spreads
from normfuse.accelerate.swap import Finding
from normfuse.functional import (
    adaptive_layer_norm,
    adaptive_rms_norm,
    add_adaptive_layer_norm,
    add_adaptive_rms_norm,
)
from normfuse.ops import checks
from normfuse.runtime.private.modules import is_hooked

KIND = "adaptive_norm"


@dataclass(eq=False)
class _NormedSum(Deferred):
    total: Sum
    norm: Any
    form: norms.Form

    @property
    def shape(self) -> tuple[int, ...]:
        return self.total.shape

    def compute(self) -> Tensor:
        if self.total.is_computed:
            y: Tensor = self.norm(self.total.result())
            return y
        return self.total.shared(self.total.normalized(self.norm, self.form, self.total.is_shared))


@dataclass(eq=False)
class _Modulated(Deferred):
    frame: Frame
    source: Tensor | Sum
    norm: Any
    form: norms.Form
    scale: Tensor
    sigmoid: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    def compute(self) -> Tensor:
        return self._shifted(None)

    def settle(self) -> Sequence[Tensor] | None:
        return [self.source, self.scale] if isinstance(self.source, Tensor) else None

    def plus(self, other: Any) -> Tensor | None:
        shift = computed(other)
        return self._shifted(shift) if _fits(shift, self.shape, self.scale.device) else None

    def _shifted(self, shift: Tensor | None) -> Tensor:
        swap.note(self.frame.module, KIND)
        total, form, scale = self.source, self.form, overwritten.safe_to_save(self.scale)
        options: Any = {"scale": scale, "shift": shift, "eps": form.eps, "sigmoid": self.sigmoid}
        if isinstance(total, Sum) and not total.is_computed:
            add_norm: Any = add_adaptive_layer_norm if form.center else add_adaptive_rms_norm
            given = total.operands(self.norm)
            y = total.shared(add_norm(**given, **options, return_sum=total.is_shared))
        else:
            swap.note(self.norm, *swap.kinds_of(self.norm))
            x = overwritten.safe_to_save(computed(total))
            y = (adaptive_layer_norm if form.center else adaptive_rms_norm)(x, **options)
        return y.to(checks.widened(form.out_dtype, scale, shift))


def is_bare(form: norms.Form | None) -> bool:
    return form is not None and form.weight is None and form.bias is None


def _fits(x: Any, shape: tuple[int, ...], device: torch.device) -> bool:
    return spreads(x, shape, device) and x.shape[-1] == shape[-1] and swap.in_order(x)


def _modulated(frame: Frame, x: Any, scale: Any, sigmoid: bool) -> _Modulated | None:
    source: Tensor | Sum
    if isinstance(x, _NormedSum):
        source, device = x.total, x.total.residual.device
    elif isinstance(x, Normed) and not x.swaps and is_bare(x.form):
        source, device = x.input, x.input.device
        if x.form.layout != "dense" and not swap.in_order(source):
            return None
    else:
        return None
    # A norm with a wider result than torch's has digits that the kernel's result would lack.
    usual = checks.torch_out_dtype(x.form.center, source.dtype, device)
    if torch.promote_types(usual, x.form.out_dtype) != usual or not _fits(scale, x.shape, device):
        return None
    return _Modulated(frame, source, x.norm, x.form, scale, sigmoid)


def _on_call(frame: Frame, callee: Callee, x: Any) -> Deferred | None:
    if callee.role == "sigmoid":
        return Branch(frame, computed(x)).then(callee, function="sigmoid")
    if not isinstance(x, Sum) or callee.args or callee.kwargs:
        return None
    form = x.form_of(callee.function, x.is_shared)
    return _NormedSum(x, callee.function, form) if form and is_bare(form) else None


def _on_product(frame: Frame, left: Any, right: Any) -> _Modulated | None:
    for gate, x in ((left, right), (right, left)):
        if isinstance(gate, Branch) and gate.is_gate and gate.function == "sigmoid":
            return _modulated(frame, x, gate.gate(), True)
    return None


def _times_one_plus(
    frame: Frame, defer: int, x: Any, scale: Any, one: Any, one_first: bool, x_first: bool
) -> Any:
    """`x * (1 + scale)`, in any order."""
    x = taken(x)
    if KIND in frame.kinds and (result := _modulated(frame, x, scale, False)):
        return calls.handed(frame, defer, result)
    factor = one + scale if one_first else scale + one
    return computed(x) * factor if x_first else factor * computed(x)


def _one_plus(node: ast.expr) -> tuple[ast.expr, ast.expr, ast.expr] | None:
    """The scale, the one, and whether that comes first. An index moves on to the scale."""
    match node:
        case ast.BinOp(ast.Constant(1) as one, ast.Add(), scale):
            return scale, one, ast.Constant(True)
        case ast.BinOp(scale, ast.Add(), ast.Constant(1) as one):
            return scale, one, ast.Constant(False)
        case ast.Subscript(inner, index) if found := _one_plus(inner):
            return ast.Subscript(found[0], index, ast.Load()), *found[1:]
    return None


def _match(node: ast.expr, body: Body) -> Site | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        if found := _one_plus(node.right):
            return Site(_times_one_plus, [node.left, *found, ast.Constant(True)], (), [node.left])
        # The scale is then read after the other factor, which must not be able to change it.
        apart = flow.reads(node.left) & flow.reads(node.right) <= {body.self}
        if (found := _one_plus(node.left)) and flow.is_pure(node.left) and apart:
            return Site(
                _times_one_plus, [node.right, *found, ast.Constant(False)], (), [node.right]
            )
    return None


def products(outline: Outline) -> list[Step]:
    """The sites that multiply by one plus a scale, or by a sigmoid."""
    found = [step for step in outline.steps if step.function is _times_one_plus]
    for step in outline.steps:
        if any(roles.beneath_wrappers(each) == "sigmoid" for each in step.callees):
            found += [taker for taker in step.takers if taker.function is calls.multiply]
    return found


def _examine(outline: Outline) -> list[Finding]:
    nodes = [step.node for step in products(outline)]
    found = [
        norm
        for step in outline.steps
        if step.function is calls.call and any(taker.node in nodes for taker in step.takers)
        for norm in filter(norms.takes_sums, step.callees)
    ]
    bare = [norm for norm in found if next(norm.parameters(), None) is None]
    if bare and all(map(is_hooked, bare)):
        return [Finding(KIND, True, "its norm has a hook, so it is called", idle=True)]
    reason = "" if bare else "its norm has a weight of its own"
    return [Finding(KIND, bool(bare), reason)] if found else []


RULE = Rule((KIND,), _match, _on_call, _examine, _on_product)
