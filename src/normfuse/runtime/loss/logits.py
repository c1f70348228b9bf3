"""`cross_entropy`, whose backward writes the gradient over the logits if nobody else has them."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normfuse.backends import forced
from normfuse.ops.loss import CrossEntropy
from normfuse.runtime import bound, route, selection, strides
from normfuse.runtime.loss import common, rescaled
from normfuse.runtime.private import calls, saving
from normfuse.runtime.private import losses as private
from normfuse.runtime.watchers import Watcher, watcher_of


def cross_entropy(
    function: route.Function, options: CrossEntropy.Options, input: Tensor, target: Tensor
) -> Tensor:
    if (node := common.recorded(function, options, input=input, target=target)) is not None:
        return node  # type: ignore[no-any-return]
    name = function.__name__
    operation = CrossEntropy.validate(name, {"input": input, "target": target}, options, None)
    watcher, shape = watcher_of((input, target))[0], target.shape
    target = common.checked_labels(name, operation, target, watcher)
    if not 2 <= input.ndim <= 4:
        input, target = input.reshape(-1, operation.width), target.reshape(-1)

    backend = "reference"
    if watcher == Watcher.NOBODY and is_grad_enabled() and input.requires_grad:
        # Checkpointing is such a hook in both of its passes, so they save the same tensors.
        if saving.top_hooks(True) is None:
            backend = selection.choose(input.device, operation.obstacle(compiling=False))
    if backend == "reference":
        losses = route.run(function, CrossEntropy, tuple(options), (input, target))
    else:
        call = bound.bind(operation, backend, forced.name is not None, input.device)
        losses, _ = _over_logits(call, strides.as_dense_rows(input.resolve_neg()), target)
    traced = watcher == Watcher.TRACER or is_dynamo_compiling()
    return common.reduced(operation, losses.view(shape), target, options.reduction, traced)


class LossOverLogits(torch.autograd.Function):
    """It saves a detached alias, so that each holder of the logits shows in the storage's count.

    A saved tensor would not do: the caller's would be the very same, and a view would hold its
    base. But an alias is not in the graph. So higher derivatives flow through a second result,
    `link`, which is zeros that take no memory, and whose gradient is passed on to the logits.
    """

    @staticmethod
    def forward(ctx: Any, call: bound.BoundCall, input: Tensor, target: Tensor) -> Any:
        losses, normalizer = call.forward(True, None, input, target)
        link = input.new_zeros(()).expand(input.shape)
        ctx.call, ctx.rescaling = call, rescaled.node_of(input)
        ctx.save_for_backward(input.detach(), target, normalizer, link)
        ctx.set_materialize_grads(False)
        return losses, link

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dlink: Tensor | None) -> Any:
        if dy is None:
            return None, dlink, None
        if is_grad_enabled() or is_dynamo_compiling() or calls.observed():
            logits, target, normalizer, link = ctx.saved_tensors
            logits = logits + link if is_grad_enabled() else logits
        else:
            logits, target, normalizer, _ = private.take_saved(ctx)
            usual = dlink is None and bound.in_memory(dy)
            if usual and rescaled.takes_over(
                ctx.rescaling, ctx.call, dy, logits, target, normalizer
            ):
                return None, None, None
            if usual and _is_spare(logits):
                common.backward_in_place(ctx.call, dy, logits, target, normalizer)
                return None, logits, None
        dinput, _ = ctx.call.backward((dy,), (logits, target, normalizer), (True, False))
        return None, dinput if dlink is None else dinput + dlink, None


_over_logits = calls.direct_apply(LossOverLogits)


def _is_spare(logits: Tensor) -> bool:
    return private.is_alone(logits) and not strides.overlaps_itself(logits)
