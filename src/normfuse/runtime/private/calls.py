"""Every use of torch's private API, each with its reason. tests/test_tracing.py exercises them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

_Function = TypeVar("_Function", bound=Callable[..., object])

_PROXY = torch._C._TorchDispatchModeKey.PROXY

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
