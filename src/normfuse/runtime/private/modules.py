"""torch's private API for modules: their hooks, parameters and children."""

import functools
import traceback
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as hooks

# Instance attributes that take the place of the class's forward.
_REPLACEMENTS = ("forward", "_compiled_call_impl")
# The global hooks of torch's FLOP counter and memory tracker, which only note who is running.
_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")
_HOOK_KINDS = ("forward_pre", "forward", "backward_pre", "backward")
# A torch that keeps its hooks elsewhere is taken to have some, so every child is called.
_UNKNOWN = {0: object()}
_GLOBAL_HOOKS = [getattr(hooks, f"_global_{kind}_hooks", _UNKNOWN) for kind in _HOOK_KINDS]


class Bystander(functools.partial[None]):
    """A hook of normfuse's own, for which no fusion gives way. It misses a fused child's calls."""


def hooks_of(module: nn.Module) -> list[object]:
    """Whatever runs when the module is called, besides its class's forward. No public list says.

    Trackers are left out: a forward that they watch must match a recomputation that they do not.
    """
    state = module.__dict__
    tables = (*_GLOBAL_HOOKS, *(state.get(f"_{kind}_hooks", _UNKNOWN) for kind in _HOOK_KINDS))
    found = [hook for table in tables for hook in table.values()]
    found = [hook for hook in found if type(hook) is not Bystander]
    found += [state[name] for name in _REPLACEMENTS if state.get(name)]
    return [hook for hook in found if getattr(hook, "__module__", None) not in _TRACKERS]


def is_hooked(module: nn.Module) -> bool:
    """`bool(hooks_of(module))`, in a fifth of the time where there are none."""
    state = module.__dict__
    return bool(
        state.get("_forward_pre_hooks", True) or state.get("_forward_hooks", True)
        or state.get("_backward_pre_hooks", True) or state.get("_backward_hooks", True)
        or any(_GLOBAL_HOOKS) or "forward" in state or state.get("_compiled_call_impl")
    ) and bool(hooks_of(module))  # fmt: skip


def is_leaf(module: nn.Module) -> bool:
    """`not any(module.children())`, without two generators on the path of every call."""
    return not module.__dict__["_modules"]


def registered(module: nn.Module) -> dict[str, Any]:
    """The children by name. Unlike `getattr`, this runs no `__getattr__` of the model's."""
    children: dict[str, Any] = module.__dict__["_modules"]
    return children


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
    own = {name: vars(module)[name].copy() for name in ("_parameters", "_buffers", "_modules")}
    vars(twin).update({**vars(module), **blank, **own, "training": module.training})
    for name in _REPLACEMENTS:
        vars(twin).pop(name, None)
    return twin


def loading_strictly() -> bool:
    """The `strict` of the `load_state_dict` under way, which tells every module that it is True."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is nn.Module.load_state_dict.__code__:
            return bool(frame.f_locals["strict"])
    return True


def is_watched(tensor: Tensor) -> bool:
    """Whether anyone has asked for the tensor's gradient. No public attribute lists its hooks."""
    return tensor.retains_grad or bool(getattr(tensor, "_backward_hooks", True))
