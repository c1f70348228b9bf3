"""An addition, then a norm: one kernel, which takes a deferred bias and dropout too.

If only the norm sees the sum, the addition is deferred to it. If the model uses the sum again, the
addition computes both results, and the norm's call finds its own ready.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normfuse.accelerate import norms, swap
from normfuse.accelerate.rewriting import flow, links, lookahead
from normfuse.accelerate.rewriting.calls import handed, is_operand
from normfuse.accelerate.rewriting.deferred import Deferred, computed, taken
from normfuse.accelerate.rewriting.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewriting.outline import Outline
from normfuse.accelerate.roles import Callee
from normfuse.accelerate.rules.branch import Branch
from normfuse.accelerate.swap import Finding, served
from normfuse.functional import add_layer_norm, add_rms_norm
from normfuse.runtime.private.modules import is_hooked


@dataclass(eq=False)
class _Sum(Deferred):
    branch: Branch
    residual: Tensor  # of the branch's shape, or broadcast to it
    branch_first: bool  # the order of the operands decides the result's strides

    @property
    def shape(self) -> tuple[int, ...]:
        return self.branch.shape

    def compute(self) -> Tensor:
        x = self.branch.run("residual")
        return x + self.residual if self.branch_first else self.residual + x

    def normalized(self, norm: Any, return_sum: bool) -> Any:
        """The fused result, or None if this norm or these operands need stock's code."""
        branch, residual = self.branch, self.residual
        dtype = torch.promote_types(branch.dtype, residual.dtype)
        form = norms.form_of(norm, branch.shape, dtype, residual.device)
        if form is None:
            return None
        contiguous = residual.is_contiguous() and (branch.linear or branch.input.is_contiguous())
        if not contiguous and (return_sum or form.layout != "dense"):
            return None
        if return_sum and torch.is_grad_enabled() and not self._requires_grad():
            return None  # the norm's weight would give the sum a gradient
        swap.note(branch.frame.module, "residual")
        x, bias = branch.without_bias()
        swap.note(norm, *swap.kinds_of(norm))
        return (add_layer_norm if form.center else add_rms_norm)(
            x, residual, input_bias=bias, dropout_p=branch.dropout_p, return_sum=return_sum,
            out_dtype=form.out_dtype, save_output=form.save_output, **form.arguments(),
        )  # fmt: skip

    def _requires_grad(self) -> bool:
        parameters = self.branch.linear.parameters() if self.branch.linear else ()
        return any(each.requires_grad for each in (self.residual, self.branch.input, *parameters))


def _sum(frame: Frame, left: Any, right: Any) -> _Sum | None:
    """The deferred sum, if the addition cannot fail."""
    orders = [(left, right, True), (right, left, False)]
    for x, other, first in orders[::-1] if isinstance(right, Branch) else orders:
        if not is_operand(frame, x) or not served(residual := computed(other)):
            continue
        plain = isinstance(x, Branch) and x.function == "identity"
        branch = x if plain and not x.is_computed else Branch(frame, computed(x))
        shape = branch.shape
        sizes = zip(residual.shape[::-1], shape[::-1], strict=False)
        fits = residual.ndim <= len(shape) and all(size in (1, full) for size, full in sizes)
        if fits and residual.shape[-1] == shape[-1] and residual.device == branch.input.device:
            return _Sum(branch, residual, first)
    return None


def _add(
    frame: Frame, defer: int, left: Any, right: Any, next_callee: Callable[[int], Any] | None
) -> Any:
    left, right = taken(left), taken(right)
    total = _sum(frame, left, right) if "residual" in frame.kinds else None
    if total is None:
        return computed(left) + computed(right)
    norm, is_last_use = lookahead.predicted(next_callee, total.ndim)
    if defer and defer != links.SHARED and is_last_use:
        return handed(frame, defer, total)
    if norm is not None and (results := total.normalized(norm, return_sum=True)):
        frame.ahead = (norm, *results)
        return results[1]
    return total.result()


def _on_call(frame: Frame, callee: Callee, x: Any) -> Any:
    if callee.args or callee.kwargs:
        return None
    if isinstance(x, _Sum):
        y = x.normalized(callee.function, return_sum=False)
        return None if y is None else Branch(frame, y, after_norm=True)  # a dropout may follow
    if frame.ahead is not None:
        (norm, y, h), frame.ahead = frame.ahead, None
        if callee.function is norm and x is h:
            return y
    return None


def _match(node: ast.expr, body: Body) -> Site | None:
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add):
        return None
    operands = [node.left, node.right]
    if not flow.may_be_tensors(*operands):
        return None
    prediction, callees = lookahead.next_callee(node, body)
    return Site(_add, [*operands, prediction], operands=operands, callees=callees)


def _examine(outline: Outline) -> list[Finding]:
    additions = [step for step in outline.steps if step.function is _add]
    found = [each for step in additions for each in (*step.callees, *step.consumers)]
    if found := [each for each in found if norms.takes_sums(each)]:
        if all(map(is_hooked, found)):
            return [Finding("residual", True, "its norm has a hook, so it is called", idle=True)]
        return [Finding("residual", True)]
    children = (each for step in outline.steps for each in step.callees)
    if any(step.after_child for step in additions) and any(map(norms.takes_sums, children)):
        return [Finding("residual", False, "none of its sums goes straight to a norm")]
    return []


RULE = Rule(("residual",), _match, _on_call, _examine)
