"""A kernel's yardstick: torch's operators read and write what it must, and compute nothing."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from normfuse import backends
from normfuse.ops.declaration import Launcher, Operation
from normfuse.runtime import bound
from normfuse.runtime.private.calls import direct_apply
from normfuse.tools.bench.grids import OPERATIONS, Cell

_FAMILIES = ("", "glu", "rotary")  # whose tensors of the input's size all have one shape


def move(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Read each input once and write each output once, by torch's quickest operators for that."""
    odd = inputs[0].shape[-1] * inputs[0].itemsize % 4
    if odd and all(tensor.is_contiguous() for tensor in (*inputs, *outputs)):
        inputs, outputs = ([tensor.view(-1) for tensor in each] for each in (inputs, outputs))
    inputs, outputs = ([_words(tensor) for tensor in each] for each in (inputs, outputs))
    for index, output in enumerate(outputs):
        own = inputs[index :: len(outputs)] or inputs[-1:]
        operator: Any = (torch.neg, torch.sub, torch.addcmul)[len(own) - 1]
        operator(*own, out=output)


def _words(tensor: Tensor) -> Tensor:
    """The same bytes, four at a time, so that torch converts nothing."""
    if tensor.itemsize == 4:
        return tensor
    pairs = tensor.stride(-1) == 1 and tensor.shape[-1] % 2 == 0
    return tensor.view(torch.float32 if pairs else torch.int16)


def _forward(traffic: int, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    inputs = [t for t in tensors if t.shape == tensors[0].shape]
    outputs = [torch.empty_like(inputs[0]) for _ in range(traffic - len(inputs))]
    move(inputs, outputs)
    return tuple(outputs)


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[int, int, int], *tensors: Tensor) -> Any:
        ctx.plan = plan
        ctx.save_for_backward(*tensors)
        return _forward(plan[0], tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        (_, traffic, written), tensors = ctx.plan, ctx.saved_tensors
        gradients = [torch.empty_like(incoming[0]) for _ in range(written)]
        move([*incoming, *tensors][: traffic - written], gradients)
        large = itertools.cycle(gradients)
        shape = tensors[0].shape
        return None, *[next(large) if t.shape == shape else torch.empty_like(t) for t in tensors]


def for_cell(cell: Cell) -> Callable[..., Any] | None:
    """An autograd Function that takes the cell's tensors, and moves the bytes that it counts."""
    operation = OPERATIONS[cell.operation]
    if operation.family not in _FAMILIES:
        return None
    written = 2 if operation.family == "glu" else 1  # an addition's operands share a gradient
    plan = (operation.forward_traffic, operation.backward_traffic, written)
    apply = direct_apply(_Moved)
    return lambda *given: (
        apply(plan, *given) if torch.is_grad_enabled() else _forward(plan[0], given)
    )


@contextlib.contextmanager
def in_place_of_kernels(device: torch.device) -> Iterator[None]:
    """Within it, every kernel but those of the norms over rows only moves its bytes."""
    backend = backends.module(backends.NATIVE[device.type])
    real = backend.bind

    def bind(operation: Operation, direction: str, names: Any, device: torch.device) -> Any:
        if operation.KERNEL == "norm":
            return real(operation, direction, names, device)
        return _launcher(operation, direction, names)

    bound.cache.clear()
    try:
        with mock.patch.object(backend, "bind", bind):
            yield
    finally:
        bound.cache.clear()


def _launcher(operation: Operation, direction: str, names: Sequence[str | None]) -> Launcher:
    written = operation.writes(direction)
    large = [bool(name) and operation.describe(name or "")[0] == "element" for name in names]

    def launch(*tensors: Any) -> None:
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for name, is_large, tensor in zip(names, large, tensors, strict=True):
            groups.setdefault((is_large, name in written), []).append(tensor)
        move(groups[True, False], groups.get((True, True), []))
        for small in groups.get((False, True), ()):
            small.zero_()

    return launch
