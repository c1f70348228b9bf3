"""A linear head and its loss, a piece of the rows at a time. Only a piece's logits ever exist."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from normfuse.ops import reference
from normfuse.ops.loss import CrossEntropy
from normfuse.runtime import bound
from normfuse.runtime.loss import common

# Each piece reads the whole weight twice and rewrites its gradient, so few rows would be slow. With
# as many rows as the input has columns, a piece's logits are as large as the weight.
_FEWEST_ROWS, _MOST_ROWS = 256, 1024
_FEWEST_LOGITS = 1 << 20
# Of a half-precision product that is about to be added to the weight's float32 gradient.
_BLOCK_ELEMENTS = {"cpu": 1 << 18}
_BLOCK_ELEMENTS_ELSEWHERE = 1 << 26


def empty_results(
    operation: CrossEntropy, input: Tensor, weight: Tensor, needs: Sequence[bool]
) -> list[Tensor]:
    """The losses, and then the needed gradients: of the input, the weight and the bias."""
    wide = operation.out_dtype
    gradients = ((input.shape, input.dtype), (weight.shape, wide), (weight.shape[:1], wide))
    wanted = [each for each, need in zip(gradients, needs, strict=True) if need]
    return [input.new_empty(s, dtype=dtype) for s, dtype in ((input.shape[:1], wide), *wanted)]


def run(
    operation: CrossEntropy,
    backend: str,
    strict: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dy: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Fills `empty_results`, for an incoming gradient of `dy` in each row, or else of one.

    Every product names its `out` or is in place, so autocast leaves it alone.
    """
    results = [tensor.zero_() for tensor in empty_results(operation, input, weight, needs)]
    losses, *gradients = results
    dinput, dweight, dbias = (gradients.pop(0) if need else None for need in needs)
    dtype = operation.logits_dtype
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    dy = torch.ones_like(losses) if dy is None else dy
    call = None if backend == "reference" else bound.bind(operation, backend, strict, input.device)
    room = None
    for rows in _pieces(operation, target, input.shape[1]):
        x, labels = input[rows].to(dtype), target[rows]
        room = x.new_empty(len(x), operation.width) if room is None else room
        logits = room[: len(x)]
        if bias is None:
            torch.mm(x, weight.T, out=logits)
        else:
            torch.addmm(bias, x, weight.T, out=logits)
        incoming = dy[rows].unsqueeze(1) if any(needs) else None
        losses[rows] = _loss(operation, call, logits, labels, incoming).squeeze(1)
        if dinput is not None:
            dinput[rows] = torch.mm(logits, weight, out=x.new_empty(x.shape)).to(dinput.dtype)
        if dweight is not None:
            _add_product(dweight, logits.T, x)
        if dbias is not None:
            dbias += torch.sum(logits, 0, out=logits.new_empty(operation.width))
    return results


def _pieces(operation: CrossEntropy, target: Tensor, width: int) -> Iterator[slice | Tensor]:
    """Nearly equal shares of the rows that are not ignored, the largest first."""
    kept, total = None, len(target)
    # Finding them waits for a GPU, which is not allowed while a graph is being captured.
    if not (target.is_cuda and torch.cuda.is_current_stream_capturing()):
        found = (target != operation.ignore_index).nonzero().squeeze(1)
        kept, total = None if len(found) == total else found, len(found)
    most = max(_FEWEST_ROWS, min(width, _MOST_ROWS), _FEWEST_LOGITS // operation.width)
    if total:
        size = -(-total // -(-total // most))
        for start in range(0, total, size):
            yield slice(start, start + size) if kept is None else kept[start : start + size]


def _loss(
    operation: CrossEntropy,
    call: bound.BoundCall | None,
    logits: Tensor,
    labels: Tensor,
    dy: Tensor | None,
) -> Tensor:
    """Each row's loss. With `dy`, the logits become their gradient."""
    if call is not None:
        losses, normalizer = call.forward(True, None, logits, labels)
        if dy is not None:
            common.backward_in_place(call, dy, logits, labels, normalizer)
        return losses
    given = {"input": logits, "target": labels, "dy": dy}
    (losses,) = reference.forward(operation, given, ["y"])
    if dy is not None:
        logits.copy_(*reference.backward(operation, given, ["dinput"]))  # type: ignore[arg-type]
    return losses


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """A half-precision product is rounded once, and so errs no more for being one of many."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    elements = _BLOCK_ELEMENTS.get(total.device.type, _BLOCK_ELEMENTS_ELSEWHERE)
    height = max(1, elements // max(1, right.shape[1]))
    for part, factor in zip(total.split(height), left.split(height), strict=True):
        part += torch.mm(factor, right, out=right.new_empty(part.shape))
