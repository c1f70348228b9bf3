"""`linear_cross_entropy`: when its gradients are made, and how a watcher sees its pieces.

Forward makes the gradients while it has a piece's logits, and backward only multiplies them by the
incoming one. That is three products, as in stock torch. It cannot be done in two cases, where
backward makes the logits again:

- each row has its own incoming gradient, and the head trains;
- the logits are float16, whose gradient would underflow before GradScaler's factor arrives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normfuse.backends import forced
from normfuse.ops import reference
from normfuse.ops.loss import CrossEntropy
from normfuse.runtime import route, schemas, selection
from normfuse.runtime.loss import common, pieces
from normfuse.runtime.private import calls
from normfuse.runtime.private import losses as private
from normfuse.runtime.watchers import Watcher, watcher_of


def linear_cross_entropy(
    function: route.Function,
    options: CrossEntropy.Options,
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
) -> Tensor:
    node = common.recorded(function, options, input=input, weight=weight, target=target, bias=bias)
    if node is not None:
        return node  # type: ignore[no-any-return]
    name, reduction, compiling = function.__name__, options.reduction, is_dynamo_compiling()
    operation = CrossEntropy.of_head(name, input, weight, target, bias, options)
    (watcher, reason), shape = watcher_of((input, weight, target, bias)), target.shape
    target = common.checked_labels(name, operation, target, watcher)
    backend = selection.choose(input.device, reason or operation.obstacle(compiling))
    if watcher == Watcher.TRACER or input.is_meta:
        given = {"input": F.linear(input, weight, bias), "target": target}
        (losses,) = reference.forward(operation, given, ["y"])
        return common.reduced(operation, losses.squeeze(-1), target, reduction, traced=True)

    strict, target = forced.name is not None, target.reshape(-1)
    input = input.reshape(target.shape[0], input.shape[-1])
    if compiling:
        settings = schemas.settings(operation, backend, strict)
        loss = _operators.linear_cross_entropy(input, weight, bias, target, reduction, *settings)
    else:
        loss = _Plan(operation, backend, strict, reduction, False).run(input, weight, bias, target)
    return loss.view(shape) if reduction == "none" else loss  # type: ignore[no-any-return]


class _Plan(NamedTuple):
    operation: CrossEntropy
    backend: str
    strict: bool
    reduction: str
    compiled: bool  # the tensors may then be fake

    def run(self, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Any:
        if is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (input, weight, bias)
        ):
            return _in_pieces(self, input, weight, bias, target)
        return self.loss(self.pieces(input, weight, bias, target, None, (False,) * 3)[0], target)

    def loss(self, losses: Tensor, target: Tensor) -> Tensor:
        return common.reduced(self.operation, losses, target, self.reduction, self.compiled)

    def watcher(self, tensors: Sequence[Tensor | None]) -> Watcher:
        return Watcher.OBSERVER if self.compiled else watcher_of(tensors)[0]

    def pieces(self, *arguments: Any) -> list[Any]:
        """`pieces.run`. An observer sees one operator, and so cannot keep each piece's logits."""
        operation, backend, strict, *_ = self
        watcher = self.watcher(arguments[:-1])
        if watcher == Watcher.OBSERVER:
            settings = schemas.settings(operation, backend, strict)
            return list(_operators.linear_cross_entropy_pieces(*arguments, *settings))
        return pieces.run(operation, "reference" if watcher else backend, strict, *arguments)


class LossInPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, input: Any, weight: Any, bias: Any, target: Any) -> Tensor:
        needs = ctx.needs_input_grad[1:4]
        uneven = plan.reduction == "none" and (needs[1] or needs[2])
        early = not uneven and plan.operation.logits_dtype != torch.float16
        now = needs if early else (False,) * 3
        losses, *gradients = plan.pieces(input, weight, bias, target, None, now)
        ctx.plan = plan
        ctx.save_for_backward(input, weight, bias, target, *gradients)
        return plan.loss(losses, target)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        plan, needs = ctx.plan, ctx.needs_input_grad[1:4]
        operation, watcher = plan.operation, plan.watcher([dy])
        unseen = watcher == Watcher.NOBODY and not is_grad_enabled()
        input, weight, bias, target, *early = (
            private.take_saved(ctx) if unseen else ctx.saved_tensors
        )
        if plan.reduction == "mean":  # with no label to count, the gradients are zeros as in torch
            dy = dy / common.count(operation, target).clamp(min=1)
        elif plan.reduction == "none":
            dy = torch.where(target != operation.ignore_index, dy, 0.0)

        if is_grad_enabled() or watcher == Watcher.TRACER:
            found = _differentiable(operation, input, weight, bias, target, dy, needs)
        elif early:
            found = [_times(gradient, dy, unseen) for gradient in early]
        else:
            found = plan.pieces(input, weight, bias, target, dy.expand(target.shape), needs)[1:]
        pairs = zip((input, weight, bias), needs, strict=True)
        return None, *[found.pop(0).to(t.dtype) if need else None for t, need in pairs], None


_in_pieces = calls.direct_apply(LossInPieces)


def _times(gradient: Tensor, dy: Tensor, unseen: bool) -> Tensor:
    factor = dy.reshape(-1, *[1] * (gradient.ndim - 1))  # a scalar would not keep its precision
    return gradient.mul_(factor) if unseen and private.is_alone(gradient) else gradient * factor


def _differentiable(
    operation: CrossEntropy,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dy: Tensor,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The needed gradients in plain torch, for higher derivatives. This holds whole logits."""
    dtype = operation.logits_dtype
    input, weight = input.to(dtype), weight.to(dtype)
    logits = F.linear(input, weight, None if bias is None else bias.to(dtype))
    given = {"input": logits, "target": target, "dy": dy.reshape(-1, 1)}
    (dlogits,) = reference.backward(operation, given, ["dinput"])
    assert dlogits is not None
    found = [dlogits @ weight] if needs[0] else []
    found += [dlogits.T @ input] if needs[1] else []
    return found + ([dlogits.sum(0)] if needs[2] else [])


# ---- The registered operators: the whole Function for torch.compile, and the pieces inside it


def _whole(input: Any, weight: Any, bias: Any, target: Any, reduction: str, *settings: Any) -> Any:
    plan = _Plan(*_from_settings(settings), reduction, compiled=True)
    return plan.run(input, weight, bias, target)


def _pieces(*arguments: Any) -> list[Tensor]:
    return pieces.run(*_from_settings(arguments[6:]), *arguments[:6])


def _pieces_shapes(input: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    return pieces.empty_results(_from_settings(others[4:])[0], input, weight, others[3])


def _from_settings(settings: Sequence[Any]) -> tuple[Any, str, bool]:
    return schemas.from_settings(CrossEntropy, settings)


_library = torch.library.Library(schemas.NAMESPACE, "FRAGMENT")
_TENSORS = "Tensor input, Tensor weight, Tensor? bias, Tensor target"
_SETTINGS = schemas.settings_schema(CrossEntropy)
_library.define(f"linear_cross_entropy({_TENSORS}, str reduction, {_SETTINGS}) -> Tensor")
_library.impl("linear_cross_entropy", _whole, "CompositeImplicitAutograd")
_library.define(
    f"linear_cross_entropy_pieces({_TENSORS}, Tensor? dy, bool[] needs, {_SETTINGS}) -> Tensor[]"
)
_library.impl("linear_cross_entropy_pieces", _pieces, "CompositeExplicitAutograd")
_library.impl("linear_cross_entropy_pieces", _pieces_shapes, "Meta")
_operators = getattr(torch.ops, schemas.NAMESPACE)
