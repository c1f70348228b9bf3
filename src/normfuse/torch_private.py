"""Every use of torch's private API, each with its reason. tests/test_tracing.py exercises them."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

_Function = TypeVar("_Function", bound=Callable[..., object])

_PROXY = torch._C._TorchDispatchModeKey.PROXY
# Instance attributes that take the place of the class's forward.
_REPLACEMENTS = ("forward", "_compiled_call_impl")

# The public query needs a device type, which costs more to look up than this whole call.
any_autocast = torch._C._is_any_autocast_enabled

# False for the wrappers that `autograd.grad(is_grads_batched=True)` passes, whose type is Tensor.
has_storage: Callable[[Tensor], bool] = torch._C._has_storage


def observed() -> bool | int:
    """Whether a tracer, mode or transform must see each operation. No public call says so."""
    return (
        _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (_len_torch_function_stack() and _function_mode_watches())
    )


def transformed() -> bool:
    """The part of `observed` that holds inside torch.compile: torch.func and forward mode."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def recorded() -> bool:
    """The part of `observed` under which Python's decisions become constants of a graph."""
    if _len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_PROXY) is not None:
        return True
    return _is_tracing() or _are_functorch_transforms_active() or forward_ad._current_level >= 0


class UnobservingMode(TorchFunctionMode):
    """A mode of normfuse's own, which need not see a norm's operations."""


def _function_mode_watches() -> bool:
    # `torch.set_default_device` is a function mode too, but it only changes factory functions.
    modes = torch.overrides._get_current_function_mode_stack()
    return not all(isinstance(mode, (DeviceContext, UnobservingMode)) for mode in modes)


def hooks_of(module: nn.Module) -> list[object]:
    """Whatever runs when the module is called, besides its class's forward. No public list says."""
    state = module.__dict__
    return [
        *state["_forward_pre_hooks"].values(), *hooks._global_forward_pre_hooks.values(),
        *state["_forward_hooks"].values(), *hooks._global_forward_hooks.values(),
        *state["_backward_pre_hooks"].values(), *hooks._global_backward_pre_hooks.values(),
        *state["_backward_hooks"].values(), *hooks._global_backward_hooks.values(),
        *[state[name] for name in _REPLACEMENTS if state.get(name)],
    ]  # fmt: skip


def is_hooked(module: nn.Module) -> bool:
    """`bool(hooks_of(module))`, in a fifth of the time."""
    state = module.__dict__
    return bool(
        state["_forward_pre_hooks"] or hooks._global_forward_pre_hooks
        or state["_forward_hooks"] or hooks._global_forward_hooks
        or state["_backward_pre_hooks"] or hooks._global_backward_pre_hooks
        or state["_backward_hooks"] or hooks._global_backward_hooks
        or "forward" in state or state.get("_compiled_call_impl")
    )  # fmt: skip


def attribute(module: nn.Module, name: str, default: object = None) -> Any:
    """`getattr`, which for a parameter or a child first spends a microsecond on failing."""
    state = module.__dict__
    if name not in state and not is_dynamo_compiling():
        if name in (found := state["_parameters"]) or name in (found := state["_modules"]):
            return found[name]
    return getattr(module, name, default)


def unhooked_copy(module: nn.Module) -> nn.Module:
    """A shallow copy with no hooks, whose parameters and children can be replaced on their own."""
    twin = object.__new__(type(module))
    blank = vars(nn.Module())
    kept = {name: vars(module)[name].copy() for name in ("_parameters", "_buffers", "_modules")}
    vars(twin).update({**vars(module), **blank, **kept})
    for name in _REPLACEMENTS:
        vars(twin).pop(name, None)
    return twin


def child_names(module: nn.Module) -> tuple[str, ...]:
    """Unlike `named_children`, this lists a child that is there twice under both names."""
    return tuple(module._modules)


def loading_strictly() -> bool:
    """The `strict` of the `load_state_dict` under way, which tells every module that it is True."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is nn.Module.load_state_dict.__code__:
            return bool(frame.f_locals["strict"])
    return True


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which serves transforms and takes 5 µs."""
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def constant_under_compile(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
