"""The limit of a kernel's speed: reading and writing what it must, and computing nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from normfuse import backends
from normfuse.ops.declaration import Launcher, Operation
from normfuse.runtime import bound

# By the number of inputs: the quickest operator that reads them all. Each result is one of its
# inputs, so the values stay numbers.
_OPERATORS: dict[int, Any] = {2: torch.maximum, 3: torch.clamp}


def move(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Read each input once and write each output once. All have one shape and one dtype."""
    inputs, outputs = ([_words(tensor) for tensor in each] for each in (inputs, outputs))
    for index, output in enumerate(outputs):
        own = inputs[index :: len(outputs)] or inputs[-1:]
        _OPERATORS[max(len(own), 2)](*own * (2 if len(own) == 1 else 1), out=output)


def _words(tensor: Tensor) -> Tensor:
    """The same bytes, four at a time, so that torch converts nothing."""
    whole = tensor.stride(-1) == 1 and tensor.shape[-1] * tensor.itemsize % 4 == 0
    return tensor.detach().view(torch.int32 if whole or tensor.itemsize == 4 else torch.int16)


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
    forward = direction == "forward"
    written = operation.results(True) if forward else ["d" + name for name in operation.names()]
    large = [bool(name) and operation.describe(name or "")[0] == "element" for name in names]

    def launch(*tensors: Any) -> None:
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for name, is_large, tensor in zip(names, large, tensors, strict=True):
            groups.setdefault((is_large, name in written), []).append(tensor)
        move(groups[True, False], groups.get((True, True), []))
        for small in groups.get((False, True), ()):
            small.zero_()

    return launch
