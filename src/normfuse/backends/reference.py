"""The reference behind a kernel's interface, so that it can stand in for one that has failed."""

from collections.abc import Sequence
from typing import Any

import torch

from normfuse.ops import reference
from normfuse.ops.declaration import Launcher, Operation


def bind(operation: Operation, direction: str, names: Sequence[str | None]) -> Launcher:
    if direction == "forward":
        inputs = (*operation.names(), "seed")
    else:
        inputs = (*("d" + name for name in operation.outputs), *operation.saves)
    written = [name for name in operation.writes(direction) if name in names]

    @torch.no_grad()
    def launch(*tensors: Any) -> None:
        given: dict[str, Any] = dict.fromkeys(inputs) | {
            n: t for n, t in zip(names, tensors, strict=True) if n
        }
        compute: Any = reference.forward if direction == "forward" else reference.backward
        for name, value in zip(written, compute(operation, given, written), strict=True):
            given[name].copy_(value)

    return launch
