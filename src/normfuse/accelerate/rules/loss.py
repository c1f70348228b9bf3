"""A cross-entropy loss as one kernel, which saves the logits alone and reads them in their dtype.

F.cross_entropy(logits.float().view(-1, n), labels)     cross_entropy(logits, labels)
self.loss_function(logits, labels, ...)                 the same inside transformers' function
"""

import ast
import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normfuse.accelerate import foreign, losses
from normfuse.accelerate.plan import sites
from normfuse.accelerate.plan.guards import UNKNOWN, Value
from normfuse.accelerate.plan.planning import TOO_SMALL, Dense, Operand, Plan
from normfuse.accelerate.probe import stock
from normfuse.accelerate.recognize import callees, children
from normfuse.accelerate.rewrite import flow
from normfuse.accelerate.rewrite.engine import Body
from normfuse.accelerate.rewrite.links import Effect, Match
from normfuse.accelerate.rules import expressions, head
from normfuse.accelerate.rules.head import KIND, NO_LOGITS, Head, Rows
from normfuse.runtime.loss.rescaled import factors, rescaled

_FUNCTION, _FORWARD = stock.function("cross_entropy"), stock.forward(nn.CrossEntropyLoss)


def _torchs(
    keywords: Sequence[str], is_new: bool, plan: Plan, function: Value, x: Operand, *rest: Value
) -> Value:
    """`is_new` says that the callee is likely to be an `nn.CrossEntropyLoss` that was just made."""
    if (
        plan.wants(KIND)
        and (options := _options(plan, function, rest[1:], keywords, is_new)) is not None
    ):
        if (rows := head.rows(plan, x)) and (loss := _fused(plan, rows, rest[0], options)):
            return loss
    return callees.callee(plan, function, rest, keywords).called(plan, plan.value(x))


def _options(
    plan: Plan, function: Value, rest: Sequence[Value], keywords: Sequence[str], is_new: bool
) -> dict[str, Any] | None:
    if plan.peek(function) is UNKNOWN:
        return {} if is_new else None
    if (child := children.child(plan, function)) is not None:
        if child.forward is not _FORWARD or not plan.holds("{}.cross_entropy is {}", F, _FUNCTION):
            return None
        if not child.is_plain:
            plan.left(KIND, "its loss has a hook, so it is called")
            return None
        given = {
            name: children.attribute(plan, child, name) for name in ("weight", *losses.OPTIONS)
        }
    elif plan.holds("{} is {}", function, _FUNCTION):
        names = [*[*losses.DEFAULTS][: len(rest) - len(keywords)], *keywords]
        if not len(rest) == len({*names} & {*losses.DEFAULTS}):  # torch has the message
            return None
        given = dict(zip(names, rest, strict=True))
    else:
        return None
    known = {name: value for name, value in given.items() if plan.peek(value) is not UNKNOWN}
    settings = {name: children.setting(plan, value) for name, value in known.items()}
    if not losses.are_options(settings):
        plan.left(KIND, "its loss has class weights, or options that no kernel takes")
        return None
    return {name: settings[name] for name in losses.OPTIONS if name in settings}


def _fused(plan: Plan, rows: Rows, target: Value, options: dict[str, Any]) -> Value | None:
    like = rows.facts
    labels = "type({0}) is {1} and {0}.dtype is {2} and {0}.device == {3}"
    if not plan.holds(labels, target, Tensor, torch.int64, like.device):
        plan.left(KIND, "its targets are not classes")
        return None
    if like.ndim > 2 and not plan.assumed:  # the classes are then the second dimension
        if rows.written or not isinstance(source := rows.source, Dense):
            return None
        fits = "{0}.shape == {1}[:1] + {1}[2:] and {2}.stride(1) == 1"
        if not plan.holds(fits, target, like.shape, source.value):
            plan.left(KIND, "the classes of its logits are not their innermost dimension")
            return None
        loss = _loss(plan, rows, "{}.movedim(1, -1)")
    else:
        loss = _loss(plan, rows) if plan.holds("{}.shape == {}[:-1]", target, like.shape) else None
    return loss and plan.call(losses.as_stock, loss, like.dtype, target, **options)


def _loss(plan: Plan, rows: Rows, view: str = "{}") -> Value | None:
    """A function of the target and the options."""
    if not plan.is_large(rows.facts):
        plan.left(KIND, TOO_SMALL)
        return None
    plan.fused(KIND)
    source, index = rows.source, "{}[{}]" if rows.index else "{}"
    if isinstance(source, Dense):
        return plan.call(
            functools.partial, losses.of_logits, plan.expression(view, plan.saved(source))
        )
    if (logits := plan.computed(source)) or source.source.linear is None:
        return plan.call(
            functools.partial, losses.of_logits, plan.expression(index, logits, rows.index)
        )
    plan.fused(NO_LOGITS)
    if source.holder:
        plan.give(source.holder, plan.expression("None"))
    input, (weight, bias, _) = source.source.input.value, source.source.linear
    scale, cap = factors(source.steps)
    operands = plan.expression(index, input, rows.index), weight, bias
    return plan.call(functools.partial, losses.of_head, *operands, scale=scale, softcap=cap)


def _transformers(
    by_keyword: bool, plan: Plan, function: Value, x: Operand, args: Value, kwargs: Value
) -> Value:
    def call(logits: Value) -> Value:
        template = "{0}(*{2}, logits={1}, **{3})" if by_keyword else "{0}({1}, *{2}, **{3})"
        return plan.expression(template, function, logits, args, kwargs)

    if plan.wants(KIND) and _is_cross_entropy(plan, function) and (rows := head.rows(plan, x)):
        if rows.is_contiguous and not rows.index and (loss := _loss(plan, rows)):
            like = rows.facts
            return call(
                plan.call(
                    losses.StandIn, loss, _real(plan, rows), like.shape, like.dtype, like.device
                )
            )
    logits = plan.once(plan.value(x))
    if plan.holds("{}", plan.waiting, assumed=False):
        plan.step("{}({}, {}, {}, {})", *sites.announcing(plan, None, None), tuple)
    return call(logits)


def _is_cross_entropy(plan: Plan, function: Value) -> bool:
    live = foreign.loss_function_of(plan.peek(plan.module)) if plan.assumed else plan.peek(function)
    if not foreign.is_cross_entropy(live):
        plan.holds("{}({})", foreign.is_cross_entropy, function)
        if isinstance(live, FunctionType) and not foreign.is_library(stock.home(live)):
            plan.left(KIND, "its loss function has been replaced")
        return False
    return plan.holds(
        "{}({}) and {}.cross_entropy is {}", foreign.is_cross_entropy, function, F, _FUNCTION
    )


def _real(plan: Plan, rows: Rows) -> Value:
    """A function that gives the logits after all."""
    source = rows.source
    if isinstance(source, Head) and source.source.linear:
        operands = source.source.input.value, *source.source.linear[:2]
        logits = plan.call(functools.partial, _logits, source.steps, *operands)
    else:
        logits = plan.call(functools.partial, Tensor.contiguous, source.value)  # type: ignore[union-attr]
    return plan.call(functools.partial, _as, logits, rows.facts.shape, rows.facts.dtype)


def _logits(steps: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return rescaled(F.linear(input, weight, bias), steps, False)


def _as(logits: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return logits().to(dtype).view(shape)


def _new(plan: Plan, kind: Value) -> Value:
    """`nn.CrossEntropyLoss`, which is often made between the head and the loss."""
    if plan.holds("{} is {} or not {}", kind, nn.CrossEntropyLoss, plan.waiting):
        return kind
    return plan.call(functools.partial, *sites.announcing(plan, None, None), kind)


def is_named(function: ast.expr) -> bool:
    return flow.is_pure(function) and ast.unparse(function).endswith("cross_entropy")


def _makes_a_loss(node: ast.expr, body: Body) -> bool:
    """Whether it is `CrossEntropyLoss(...)`, or a variable that is given one."""
    if isinstance(node, ast.Name):
        values = (each for each in body.nodes if flow.assigned(each) == node.id)
        return any(
            isinstance(each, ast.Assign)
            and isinstance(each.value, ast.Call)
            and _makes_a_loss(each.value, body)
            for each in values
        )
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith("CrossEntropyLoss")


def match(node: ast.expr, body: Body) -> Match | None:
    def site(decide: Any, arguments: list[ast.expr]) -> Match:
        allows = functools.partial(head.is_returned, body)
        return Match(
            "loss", decide, arguments, arguments[1:2], Effect.ANNOUNCED, False, allows=allows
        )

    match node:
        case ast.Call(ast.Attribute(ast.Name(id=body.self), foreign.LOSS_FUNCTION) as function):
            args, keywords = node.args, node.keywords
            if by_keyword := not args and [each.arg for each in keywords[:1]] == ["logits"]:
                args, keywords = [keywords[0].value], keywords[1:]
            if args and not isinstance(args[0], ast.Starred):
                names = [each.arg and ast.Constant(each.arg) for each in keywords]
                rest = ast.Tuple(args[1:], ast.Load()), ast.Dict(names, [k.value for k in keywords])  # type: ignore[arg-type]
                arguments = [function, args[0], *(ast.copy_location(each, node) for each in rest)]
                return site(functools.partial(_transformers, by_keyword), arguments)
        case ast.Call(function) if _makes_a_loss(node, body) and flow.is_pure(function):
            return Match("new loss", _new, [function], (), Effect.ANNOUNCED, False, is_callee=True)
        case ast.Call(function, [_, _, *_]) if written := expressions.written_out(node):
            is_new = _makes_a_loss(function, body)
            is_child = expressions.may_be_child(function, body) and flow.root(function) == body.self
            if is_named(function) or (len(written[0]) == 2 and (is_new or is_child)):
                return site(functools.partial(_torchs, written[1], is_new), [function, *written[0]])
    return None
