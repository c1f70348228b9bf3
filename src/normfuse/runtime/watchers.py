"""Who is watching a call. That decides how its kernel is reached, and never what it saves."""

import enum
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from normfuse.runtime.private import calls

PLAIN = frozenset((Tensor, Parameter))


class Watcher(enum.IntEnum):
    NOBODY = 0  # the kernel is launched directly
    OBSERVER = 1  # it is launched by a registered operator
    MODE = 2  # the reference stands in for it, inside the autograd Function
    TRACER = 3  # the reference runs, and autograd differentiates it


def watcher_of(tensors: Iterable[Tensor | None]) -> tuple[Watcher, str | None]:
    """And why no kernel can run, if none can."""
    compiling, pending = is_dynamo_compiling(), False
    reason = "it runs under a tracer, a mode or a function transform"
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            if compiling or not calls.is_pending(tensor):
                return Watcher.TRACER, "an operand is a tensor subclass"
            pending = True
        elif not compiling and not calls.has_storage(tensor):
            return Watcher.TRACER, reason
    if compiling:
        traced = _exporting() or calls.transformed()
        return (Watcher.TRACER, reason) if traced else (Watcher.OBSERVER, None)
    if not calls.observed():
        return Watcher.OBSERVER if pending else Watcher.NOBODY, None
    if calls.traced():
        return Watcher.TRACER, reason
    return (Watcher.OBSERVER, None) if calls.only_observed() else (Watcher.MODE, reason)


@calls.constant_under_compile
def _exporting() -> bool:
    """Asked outside the trace, because inside one torch 2.11 says True under torch.compile too."""
    return torch.compiler.is_exporting()
