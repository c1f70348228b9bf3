"""An addition, then a norm: one kernel, which takes a deferred bias and dropout too.

If only the norm sees the sum, the addition is deferred to it. If the model uses the sum again, the
addition computes both results, and the norm's call finds its own ready. Before an adaptive norm
such a sum waits too, and the kernel's second result becomes its value.
"""

import ast
from collections.abc import Callable
from typing import Any

from normfuse.accelerate.recognize import norms
from normfuse.accelerate.recognize.roles import Callee
from normfuse.accelerate.rewrite import flow, links, lookahead
from normfuse.accelerate.rewrite.calls import handed
from normfuse.accelerate.rewrite.deferred import Deferred, computed, taken
from normfuse.accelerate.rewrite.engine import Body, Frame, Rule, Site
from normfuse.accelerate.rewrite.outline import Outline
from normfuse.accelerate.rules import adaptive, sums
from normfuse.accelerate.rules.branch import Branch
from normfuse.accelerate.swap import Finding
from normfuse.runtime.private.modules import is_hooked


def _add(
    frame: Frame, defer: int, left: Any, right: Any, next_callee: Callable[[int], Any] | None
) -> Any:
    left, right = taken(left), taken(right)
    for x, other in ((left, right), (right, left)):
        if isinstance(x, Deferred) and not x.is_computed and (y := x.plus(other)) is not None:
            return y
    total = sums.deferred(frame, left, right) if "residual" in frame.kinds else None
    if total is None:
        return computed(left) + computed(right)
    norm, is_last_use = lookahead.predicted(next_callee, total.ndim)
    if defer and is_last_use and (defer != links.SHARED or norm is not None):
        return handed(frame, defer, total)
    if norm is None or (form := total.form_of(norm, return_sum=True)) is None:
        return total.result()
    if defer == links.SHARED and adaptive.KIND in frame.kinds and adaptive.is_bare(form):
        total.is_shared = True  # its scale and shift are yet to be read
        return handed(frame, defer, total)
    y, h = total.normalized(norm, form, return_sum=True)
    frame.ahead = (norm, y, h)
    return h


def _on_call(frame: Frame, callee: Callee, x: Any) -> Any:
    if callee.args or callee.kwargs:
        return None
    if isinstance(x, sums.Sum) and (form := x.form_of(callee.function, x.is_shared)):
        y = x.shared(x.normalized(callee.function, form, x.is_shared))
        return Branch(frame, y, after_norm=True)  # a dropout may follow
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
    return Site(_add, [*operands, prediction], (), operands, callees, shares=bool(callees))


def _examine(outline: Outline) -> list[Finding]:
    shifts = [taker.node for step in adaptive.products(outline) for taker in step.takers]
    additions = [step for step in outline.steps if step.function is _add]
    additions = [step for step in additions if step.node not in shifts]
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
