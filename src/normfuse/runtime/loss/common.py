"""What both losses do around the kernels: check the labels, add up the rows, write over logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normfuse.ops.loss import CrossEntropy
from normfuse.runtime.bound import BoundCall
from normfuse.runtime.private.losses import assert_on_device
from normfuse.runtime.watchers import Watcher

# On the CPU, torch shares a sum of 32,768 terms among its threads, whose number sets the order.
_ONE_THREADS_SUM, _RUN = 16384, 1024


def recorded(function: Callable[..., Any], options: Any, **operands: Any) -> Any:
    """Under symbolic tracing, a node that calls the public function. Otherwise None."""
    for operand in operands.values():
        if isinstance(operand, torch.fx.Proxy):
            given = operands | options._asdict()
            return operand.tracer.create_proxy("call_function", function, (), given)
    return None


def checked_labels(name: str, operation: CrossEntropy, target: Tensor, watcher: Watcher) -> Tensor:
    """The target as the kernels take it. No kernel reads outside a row, whatever the label."""
    target = target.long().contiguous()
    # A tracer gets the reference, whose `gather` checks. Compiled for the CPU, the kernel does.
    if watcher == Watcher.TRACER or (target.is_cpu and is_dynamo_compiling()):
        return target
    fits = (target.clamp(0, operation.width - 1) == target) | (target == operation.ignore_index)
    message = f"{name}: target has a label that is neither a class nor ignore_index"
    if not target.is_cpu:
        assert_on_device(fits.all(), message)
        return target
    try:
        assert_on_device(fits.all(), message)
    except RuntimeError:
        raise IndexError(
            f"{name}: target has the label {int(target[~fits][0])}, "
            f"expected one in [0, {operation.width}) or ignore_index"
        ) from None
    return target


def count(operation: CrossEntropy, target: Tensor) -> Tensor:
    """Of the labels that are not ignored."""
    return (target != operation.ignore_index).sum()


def reduced(
    operation: CrossEntropy, losses: Tensor, target: Tensor, reduction: str, traced: bool
) -> Tensor:
    if reduction == "none":
        return losses
    while not traced and losses.is_cpu and losses.numel() > _ONE_THREADS_SUM:
        losses = F.pad(losses.flatten(), (0, -losses.numel() % _RUN)).view(-1, _RUN).sum(1)
    return losses.sum() if reduction == "sum" else losses.sum() / count(operation, target)


def backward_in_place(
    call: BoundCall, dy: Tensor, logits: Tensor, target: Tensor, normalizer: Tensor
) -> None:
    """Replace the logits with their gradient."""
    launch = call.launcher("backward", ("dy", *call.operation.saves, "dinput"))
    launch(dy.contiguous(), logits, target, normalizer, logits, torch.get_num_threads())
