"""Gives one module another forward, and changes nothing else about it.

The module stays the same object, with the same parameters, hooks and attributes. Its class becomes
a subclass with the same name. A forward bound to the instance would not survive pickling or
DataParallel's replicas, and a patched class would reach every other model in the process.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime.private.calls import recorded

# The instance attribute that switches the fused forward on: a tuple of the kinds of work to fuse.
# It lets `undo` work where others have since subclassed the module or kept its bound forward.
MARK = "_normfuse_kinds"


class Finding(NamedTuple):
    """One kind of work that a module does."""

    kind: str
    fusable: bool
    reason: str = ""  # why not, or else what to know


class Handler(NamedTuple):
    """How one family of modules is recognised and run."""

    # Takes a module and its parent. Finds nothing in a module of another family.
    examine: Callable[[Any, nn.Module | None], list[Finding]]
    # Takes the module and its arguments. Gives NotImplemented for a call that it leaves to stock.
    forward: Callable[..., Any]
    # The same for calls that a compiler or tracer records, which otherwise all go to stock.
    recorded: Callable[..., Any] | None = None


HANDLERS: dict[str, Handler] = {}  # pickles store these names, so they never change


def apply(module: nn.Module, handler: str, kinds: tuple[str, ...]) -> None:
    if handler_of(module) is None:
        module.__class__ = _fused_class(original_class(module), handler)
    vars(module)[MARK] = kinds


def undo(module: nn.Module) -> None:
    vars(module).pop(MARK, None)
    if "_normfuse_original" in vars(type(module)):
        module.__class__ = original_class(module)


def kinds_of(module: nn.Module) -> tuple[str, ...]:
    kinds: tuple[str, ...] = vars(module).get(MARK, ())
    return kinds


def handler_of(module: nn.Module) -> str | None:
    return getattr(type(module), "_normfuse_handler", None)


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_normfuse_original", type(module))


def served(tensor: object) -> bool:
    """Whether an argument is of the ordinary sort that fused forwards take."""
    return (
        type(tensor) is Tensor
        and tensor.dtype in KERNEL_DTYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.ndim > 0
    )


def rebuild(original: type, handler: str) -> nn.Module:
    """An empty swapped module. Pickles name this function, so it keeps its name and place."""
    return object.__new__(_fused_class(original, handler))


@functools.cache
def _fused_class(original: Any, handler: str) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return rebuild, (original, handler), self.__getstate__()

    namespace = {
        "__module__": original.__module__,  # torch.fx decides by this what not to trace into
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "_normfuse_original": original,
        "_normfuse_handler": handler,
        "forward": _forward_for(original, HANDLERS[handler]),
    }
    return type(original.__name__, (original,), namespace)


def _forward_for(original: Any, handler: Handler) -> Callable[..., Any]:
    # Bound here, because the function is given other globals below.
    mark, compiling, tracing, (_, eager, traced) = MARK, is_compiling, recorded, handler

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fused = traced if compiling() or tracing() else eager
        if fused is not None and mark in self.__dict__:
            result = fused(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return original.forward(self, *args, **kwargs)

    # TorchScript compiles the source of the wrapped function, with the globals of this one. And
    # dynamo counts recompilations by code object, so each class has its own.
    scope = inspect.unwrap(original.forward).__globals__
    twin = types.FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    return functools.update_wrapper(twin, original.forward)
