"""torch's private API for calls: who is watching one, and quicker ways to make one.

A torch without one of these names gets a slower, public way. Where no public call can tell whether
anyone is watching, it is assumed that someone is.
"""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils._python_dispatch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from normfuse.runtime import unrolling

_Function = TypeVar("_Function", bound=Callable[..., object])

_missing: list[str] = []


def _find(path: str, otherwise: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        _missing.append(f"torch.{path}")
        return otherwise


def _assumed(*_: object) -> bool:
    return True


def _any_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


_count_dispatch_modes = _find("_C._len_torch_dispatch_stack", _assumed)
_count_function_modes = _find("_C._len_torch_function_stack", _assumed)
_transforms_active = _find("_C._are_functorch_transforms_active", _assumed)
_jit_tracing = _find("_C._is_tracing", getattr(torch.jit, "is_tracing", bool))
_dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack", lambda: [None])
_function_modes = _find("overrides._get_current_function_mode_stack", lambda: [None])
_forward_ad: Any = forward_ad
if _find("autograd.forward_ad._current_level", None) is None:
    _forward_ad = types.SimpleNamespace(_current_level=0)
_function_base = _find("_C._FunctionBase", None)

# The public query needs a device type, which costs more to look up than this whole call.
any_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _any_autocast)
# False for the wrappers that `autograd.grad(is_grads_batched=True)` passes, whose type is Tensor.
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage", _has_storage)
# The public wrapper takes twice as long.
increment_version = _find("_C._increment_version", torch.autograd.graph.increment_version)
_counts_versions = _find("Tensor._version", None) is not None

if _missing:
    warnings.warn(f"normfuse is slower on a torch without {', '.join(_missing)}", stacklevel=2)

# Modes and subclasses are known by name, because some of their modules take a second to import.
# These dispatch modes count or keep operations, and need not understand them.
_OBSERVERS = {
    "torch.utils.checkpoint._CachingTorchDispatchMode",
    "torch.utils.checkpoint._CachedTorchDispatchMode",
    "torch.utils.flop_counter._FlopCounterMode",
    "torch.distributed._tools.mem_tracker.MemTracker",
    "torch.distributed._tools.fsdp2_mem_tracker.FSDPMemTracker",
}
_RECORDERS = ("torch.fx.", "torch._export.", "torch.export.")
_TRACERS = (*_RECORDERS, "torch._subclasses.", "builtins.NoneType")
# `torch.set_default_device` is a function mode, but it only changes factory functions.
_DEFAULT_DEVICE = "torch.utils._device.DeviceContext"
# The result of a collective. Any operator waits for it, and then runs on the plain tensor.
_PENDING = "torch.distributed._functional_collectives.AsyncCollectiveTensor"


class UnobservingMode(TorchFunctionMode):
    """A mode of normfuse's own, which need not see a norm's operations."""


def _watching_function_modes() -> list[str]:
    names = [_name(mode) for mode in _function_modes() if not isinstance(mode, UnobservingMode)]
    return [name for name in names if name != _DEFAULT_DEVICE]


# Whether a tracer, mode or transform must see each operation. No public call says so. OBSERVED is
# an expression for generated code, and WATCHING has the names that it uses.
OBSERVED = unrolling.OBSERVED
WATCHING: dict[str, Any] = {
    "_count_dispatch_modes": _count_dispatch_modes,
    "_count_function_modes": _count_function_modes,
    "_forward_ad": _forward_ad,
    "_jit_tracing": _jit_tracing,
    "_transforms_active": _transforms_active,
    "_watching_function_modes": _watching_function_modes,
}
observed: Callable[[], object] = unrolling.observed(WATCHING)


def transformed() -> bool:
    """The part of `observed` that holds inside torch.compile: torch.func and forward mode."""
    return bool(_transforms_active() or _forward_ad._current_level >= 0)


def recorded() -> bool:
    """The part of `observed` under which Python's decisions become constants of a graph."""
    if _count_dispatch_modes() and any(name.startswith(_RECORDERS) for name in _modes()):
        return True
    return bool(_jit_tracing() or _transforms_active() or _forward_ad._current_level >= 0)


def traced() -> bool:
    """Whether what is watching needs standard operations, and their standard derivatives."""
    return recorded() or any(name.startswith(_TRACERS) for name in _modes())


def only_observed() -> bool:
    """Whether every active mode is content with a registered operator."""
    return _OBSERVERS.issuperset(_modes())


def is_pending(tensor: Tensor) -> bool:
    return _name(tensor) == _PENDING


def _modes() -> list[str]:
    return [*map(_name, _dispatch_modes()), *_watching_function_modes()]


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def version(tensor: Tensor) -> object:
    """How often the tensor has been changed in place. If that is unknown, it equals nothing."""
    return tensor._version if _counts_versions else object()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which serves transforms and takes 5 µs."""
    if _function_base is None:
        return function.apply
    apply: Callable[..., Any] = vars(_function_base)["apply"].__get__(None, function)
    return apply


def constant_under_compile(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
