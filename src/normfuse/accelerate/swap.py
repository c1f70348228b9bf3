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
from torch import nn
from torch.compiler import is_dynamo_compiling

from normfuse.accelerate import foreign, marks
from normfuse.accelerate.marks import MARK, Finding, Mark
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Plan, Setting
from normfuse.accelerate.plan.sites import Site
from normfuse.accelerate.rewrite import source
from normfuse.accelerate.rewrite.rehearsal import Stage
from normfuse.runtime import recompute
from normfuse.runtime.private import calls, modes

Forward = Callable[..., Any]


class Place(NamedTuple):
    """Where a module is, and what its inputs are likely to be."""

    parent: nn.Module | None
    dtype: torch.dtype
    on_gpu: bool
    stage: Stage


class Handler(NamedTuple):
    """How one family of modules is recognised and run."""

    # Finds nothing in a module of another family.
    examine: Callable[[Any, Place], list[Finding]]
    # Takes a plan and the original class. Gives the forward to run, or None for the class's own.
    choose: Callable[[Plan, Any], Forward | None]
    # Takes the class's forward and the module's arguments, where nothing may be fused.
    unfused: Forward | None = None


HANDLERS: dict[str, Handler] = {}  # pickles store these names, so they never change


def apply(module: nn.Module, handler: str, kinds: tuple[str, ...]) -> None:
    if marks.handler_of(module) is None:
        set_class(module, _fused_class(marks.true_class(module), handler))
    vars(module)[MARK] = Mark(kinds)


def undo(module: nn.Module) -> None:
    vars(module).pop(MARK, None)
    if marks.true_class(module) is not type(module):
        set_class(module, marks.true_class(module))


def set_class(module: nn.Module, kind: Any) -> None:
    for name in foreign.BOUND_FORWARDS:
        if _holds_forward(module, name):
            vars(module)[name] = types.MethodType(kind.forward, module)
    module.__class__ = kind


def reaches_forward(module: nn.Module) -> bool:
    """Whether a call would reach the forward of a class that the module is given."""
    held = (_holds_forward(module, name) for name in foreign.BOUND_FORWARDS)
    return "forward" not in vars(module) or any(held)


def _holds_forward(module: nn.Module, name: str) -> bool:
    held = vars(module).get(name)
    bound = isinstance(held, types.MethodType) and held.__self__ is module
    return bound and getattr(held, "__func__", None) is type(module).forward


def rebuild(original: type, handler: str) -> nn.Module:
    """An empty swapped module. Pickles name this function, so it keeps its name and place."""
    return object.__new__(_fused_class(original, handler))


class _Unannounced(nn.Module):
    """Hides a fused class from `__init_subclass__`, which might enter it in a registry."""

    def __init_subclass__(cls) -> None:
        pass


@functools.cache
def _fused_class(original: Any, handler: str) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not kind:  # a subclass, which is stored under its own name
            return original.__reduce_ex__(self, protocol)
        return rebuild, (original, handler), self.__getstate__()

    def set_state(self: nn.Module, state: Any) -> None:
        original.__setstate__(self, state)
        if MARK in vars(self):
            vars(self)[MARK] = Mark(vars(self)[MARK])

    forward = _outermost(original.forward, _forward_for(original, HANDLERS[handler]))
    namespace = {
        "__module__": original.__module__,  # torch.fx decides by this what not to trace into
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "forward": forward,
        marks.FORWARD: forward,
        marks.ORIGINAL: original,
        marks.HANDLER: handler,
    }
    # A metaclass might fill a registry too, so only ABCMeta's own work is done.
    maker: Any = abc.ABCMeta if isinstance(original, abc.ABCMeta) else type
    kind: type[nn.Module] = maker.__new__(
        type(original), original.__name__, (_Unannounced, original), namespace
    )
    kind.__bases__ = (original,)  # those who subclass it later get the usual hooks
    return kind


def _outermost(original: object, forward: object) -> Any:
    """The new forward, inside a copy of a wrapper that acts only while it is the class's forward.

    transformers checkpoints a layer in such a wrapper, which it adds from `__init_subclass__`.
    """
    wrapped = getattr(original, "__wrapped__", None)
    if isinstance(original, types.FunctionType) and "forward" in original.__code__.co_names:
        if wrapped and source.holds(original, original) and source.holds(original, wrapped):
            return source.rewrapped(original, forward, itself=True)
    return forward


def _forward_for(original: Any, handler: Handler) -> Forward:
    # Bound here, because the function is given other globals below.
    mark, compiling, unfused = MARK, is_dynamo_compiling, handler.unfused
    has_grad = torch.is_grad_enabled
    entry = Site(functools.partial(_enter, original, handler), 0, Setting())

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if mark in self.__dict__:
            if compiling():
                if unfused is not None:
                    return unfused(original.forward, self, *args, **kwargs)
            elif not (kinds := self.__dict__[mark]).is_for_backward or has_grad():
                return entry.run(kinds, self, ())(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    # TorchScript compiles the source of the wrapped function, with the globals of this one. And
    # dynamo counts recompilations by code object, so each class has its own.
    scope = inspect.unwrap(original.forward).__globals__
    twin = types.FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    return functools.update_wrapper(twin, original.forward)


def _enter(original: object, handler: Handler, plan: Plan) -> Value:
    """The function to run for a call of the module."""
    stock = plan.expression("{}.forward", original)
    unfused = plan.call(functools.partial, handler.unfused, stock) if handler.unfused else stock
    saves_nothing = "{}() and {}()", torch.is_inference_mode_enabled, torch.is_grad_enabled
    if plan.holds(*modes.ANY_TRACER) or plan.holds(*saves_nothing):
        return unfused
    if plan.holds(*modes.ANY_MODE):
        if plan.holds("{}()", calls.recorded):
            return unfused
        if plan.holds("{}()", modes.changes_functions):
            plan.step("{}.met_a_mode = True", plan.mark)
            return unfused
    # Backward runs outside such a mode, and a checkpoint must then repeat what the forward did.
    if plan.holds("{}.met_a_mode", plan.mark):
        if plan.holds("{}()", modes.in_backward):
            return unfused
        plan.step("{}.met_a_mode = False", plan.mark)
    plan.fused(marks.CALLED)
    function = plan.expression("{}", handler.choose(plan, original) or stock)
    hooked = plan.holds(modes.ANY_HOOK, plan.let("{}.__dict__", plan.module), *modes.GLOBAL_HOOKS)
    is_seen = hooked and plan.holds("{}({})", foreign.has_unknown_hooks, plan.module)
    if is_seen or plan.wants(marks.EXPOSED) or plan.holds(*recompute.NEEDS_A_SCOPE):
        return plan.call(functools.partial, recompute.scoped, function)
    return function
