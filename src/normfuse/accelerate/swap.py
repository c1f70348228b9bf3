"""Gives one module another forward, and changes nothing else about it.

The module stays the same object, with the same parameters, hooks and attributes. Its class becomes
a subclass with the same name. A forward bound to the instance would not survive pickling or
DataParallel's replicas, and a patched class would reach every other model in the process.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

# The instance attribute that switches the fused forward on; it holds the kind of block. It lets
# `undo` work where others have since subclassed the module or kept its bound forward.
MARK = "_normfuse_kind"

# The fused forward of each kind. Pickles store the kinds' names, so those never change.
FORWARDS: dict[str, Callable[..., Any]] = {}


def apply(module: nn.Module, kind: str) -> None:
    if (original := original_class(module)) is type(module):
        module.__class__ = _fused_class(original, kind)
    vars(module)[MARK] = kind


def undo(module: nn.Module) -> None:
    vars(module).pop(MARK, None)
    if "_normfuse_original" in vars(type(module)):
        module.__class__ = original_class(module)


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_normfuse_original", type(module))


def rebuild(original: type, kind: str) -> nn.Module:
    """An empty swapped module. Pickles name this function, so it keeps its name and place."""
    return object.__new__(_fused_class(original, kind))


@functools.cache
def _fused_class(original: type, kind: str) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return rebuild, (original, kind), self.__getstate__()

    namespace = {
        "__module__": original.__module__,  # torch.fx decides by this what not to trace into
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "_normfuse_original": original,
        "forward": FORWARDS[kind],
    }
    return type(original.__name__, (original,), namespace)
