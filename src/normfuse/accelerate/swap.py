"""Gives one module another forward, and changes nothing else about it.

The module stays the same object, with the same parameters, hooks and attributes. Its class becomes
a subclass with the same name. A forward bound to the instance would not survive pickling or
DataParallel's replicas, and a patched class would reach every other model in the process.
"""

import abc
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from normfuse.accelerate.plan.devices import has_kernels
from normfuse.accelerate.rewrite import source
from normfuse.runtime.private.calls import any_autocast, recorded

# The instance attribute that switches the fused forward on: a tuple of the kinds of work to fuse.
# It lets `undo` work where others have since subclassed the module or kept its bound forward.
MARK = "_normfuse_kinds"
# Where offloading by `device_map` keeps the class's bound forward, and where it leaves it after.
_BOUND_FORWARDS = ("_old_forward", "forward")
_NEARLY_NONE = 1e-12  # a rate that takes the dropout path and drops nothing


class Verified(tuple[str, ...]):
    """The mark during `verify`: any size is fused, and the kinds that really ran are noted."""

    def __init__(self, kinds: tuple[str, ...]) -> None:
        self.ran: set[str] = set()
        self.has_dropout = self.with_dropout = False


class Finding(NamedTuple):
    """One kind of work that a module does."""

    kind: str
    fusable: bool
    reason: str = ""  # why not, or else what to know
    idle: bool = False  # fusable, but not while the reason holds
    not_on_gpu: str = ""  # why it is idle on a GPU, if it is


class Place(NamedTuple):
    parent: nn.Module | None
    previous: nn.Module | None  # the sibling before the module


class Handler(NamedTuple):
    """How one family of modules is recognised and run."""

    # Takes a module and its place. Finds nothing in a module of another family.
    examine: Callable[[Any, Place], list[Finding]]
    # Takes the module and its arguments. Gives NotImplemented for a call that it leaves to stock.
    forward: Callable[..., Any]
    # The same for calls that a compiler or tracer records, which otherwise all go to stock.
    recorded: Callable[..., Any] | None = None
    # Whether it calls `note`. Otherwise any call that it takes has run all of the module's kinds.
    notes_for_itself: bool = False


HANDLERS: dict[str, Handler] = {}  # pickles store these names, so they never change


def apply(module: nn.Module, handler: str, kinds: tuple[str, ...]) -> None:
    if handler_of(module) is None:
        set_class(module, _fused_class(original_class(module), handler))
    vars(module)[MARK] = kinds


def undo(module: nn.Module) -> None:
    vars(module).pop(MARK, None)
    if "_normfuse_original" in vars(type(module)):
        set_class(module, original_class(module))


def set_class(module: nn.Module, kind: Any) -> None:
    for name in _BOUND_FORWARDS:
        if _holds_forward(module, name):
            vars(module)[name] = types.MethodType(kind.forward, module)
    module.__class__ = kind


def reaches_forward(module: nn.Module) -> bool:
    """Whether a call would reach the forward of a class that the module is given."""
    return "forward" not in vars(module) or any(_holds_forward(module, n) for n in _BOUND_FORWARDS)


def _holds_forward(module: nn.Module, name: str) -> bool:
    held = vars(module).get(name)
    bound = isinstance(held, types.MethodType) and held.__self__ is module
    return bound and getattr(held, "__func__", None) is type(module).forward


def kinds_of(module: nn.Module) -> tuple[str, ...]:
    kinds: tuple[str, ...] = vars(module).get(MARK, ())
    return kinds


def is_verified(module: nn.Module) -> bool:
    return type(module.__dict__.get(MARK)) is Verified


def note(module: nn.Module, *kinds: str) -> None:
    """Tell `verify` that these kinds of fused code ran."""
    if type(mark := module.__dict__.get(MARK)) is Verified:
        mark.ran.update(kinds)


def dropout_p(module: nn.Module, p: float, training: bool) -> float:
    """The rate for a dropout inside the module. `verify` takes training's path in eval mode."""
    if p and not training and type(mark := module.__dict__.get(MARK)) is Verified:
        mark.has_dropout = True
        return _NEARLY_NONE if mark.with_dropout else 0.0
    return float(p) if training else 0.0


def handler_of(module: nn.Module) -> str | None:
    return getattr(type(module), "_normfuse_handler", None)


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_normfuse_original", type(module))


def served(tensor: object) -> bool:
    """Whether an argument is of the ordinary sort that fused forwards take."""
    return (
        type(tensor) is Tensor
        and has_kernels(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.ndim > 0
    )


def in_order(tensor: Tensor) -> bool:
    """Whether torch's elementwise operators give a contiguous result for it, as the kernels do."""
    if tensor.is_contiguous():
        return True
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return 0 not in strides and strides == sorted(strides, reverse=True)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if any_autocast() and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def rebuild(original: type, handler: str) -> nn.Module:
    """An empty swapped module. Pickles name this function, so it keeps its name and place."""
    return object.__new__(_fused_class(original, handler))


class _Unannounced(nn.Module):
    """Hides a fused class from `__init_subclass__`, which might enter it in a registry."""

    def __init_subclass__(cls) -> None:
        pass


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
        "forward": _outermost(original.forward, _forward_for(original, HANDLERS[handler])),
    }
    # A metaclass might fill a registry too, so only ABCMeta's own work is done.
    maker: Any = abc.ABCMeta if isinstance(original, abc.ABCMeta) else type
    kind: type[nn.Module] = maker.__new__(
        type(original), original.__name__, (_Unannounced, original), namespace
    )
    kind.__bases__ = (original,)  # those who subclass it later get the usual hooks
    return kind


def _outermost(original: Any, forward: Any) -> Any:
    """The new forward, inside a copy of a wrapper that acts only while it is the class's forward.

    transformers checkpoints a layer in such a wrapper, which it adds from `__init_subclass__`.
    """
    wrapped = getattr(original, "__wrapped__", None)
    if isinstance(original, types.FunctionType) and "forward" in original.__code__.co_names:
        if wrapped and source.holds(original, original) and source.holds(original, wrapped):
            return source.rewrapped(original, forward, itself=True)
    return forward


def _forward_for(original: Any, handler: Handler) -> Callable[..., Any]:
    # Bound here, because the function is given other globals below.
    mark, compiling, tracing, (_, eager, traced, notes) = MARK, is_compiling, recorded, handler
    kind_of, verified, unhandled = type, Verified, NotImplemented

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fused = traced if compiling() or tracing() else eager
        if fused is not None and mark in self.__dict__:
            result = fused(self, *args, **kwargs)
            if result is not unhandled:
                if not notes and kind_of(kinds := self.__dict__[mark]) is verified:
                    kinds.ran.update(kinds)
                return result
        return original.forward(self, *args, **kwargs)

    # TorchScript compiles the source of the wrapped function, with the globals of this one. And
    # dynamo counts recompilations by code object, so each class has its own.
    scope = inspect.unwrap(original.forward).__globals__
    twin = types.FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    return functools.update_wrapper(twin, original.forward)
