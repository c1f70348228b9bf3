"""torch's private API for guards, which ask about modes and hooks without calling any Python."""

import torch
from torch import nn
from torch.nn.modules import module as _module

from normfuse.runtime.private import calls

_KINDS = ("forward_pre", "forward", "backward_pre", "backward")
_HAS_TABLES = all(f"_{kind}_hooks" in vars(nn.Module()) for kind in _KINDS)

# Each is a template and what fills it. This one is true if a mode or forward-mode AD is on.
ANY_MODE = (
    "{}() or {}() or {}._current_level >= 0",
    *(calls._count_dispatch_modes, calls._count_function_modes, calls._forward_ad),
)
# And this if a tracer or a transform is. Neither can start in the middle of a forward.
ANY_TRACER = ("{}() or {}()", calls._jit_tracing, calls._transforms_active)

# Templates for a module's `__dict__`. GLOBAL_HOOKS fill the rest of the first.
ANY_HOOK = " or ".join(
    [
        *(f"{{0}}['_{kind}_hooks']" if _HAS_TABLES else "True" for kind in _KINDS),
        "'forward' in {0} or '_compiled_call_impl' in {0} or {1} or {2} or {3} or {4}",
    ]
)
GLOBAL_HOOKS = [getattr(_module, f"_global_{kind}_hooks", True) for kind in _KINDS]
# `nn.Module.__call__`, unless that is patched, as it is while fx traces.
CALL = vars(nn.Module).get("_wrapped_call_impl")
CHILDREN = "{0}['_modules']"
REGISTRIES = ("{0}['_parameters']", "{0}['_buffers']", CHILDREN)


def changes_functions() -> bool:
    """Whether a function mode is on that might replace `F.gelu` or any other function."""
    return bool(calls._watching_function_modes())


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
