"""The private names of transformers, kernels, peft, accelerate and DeepSpeed, and nothing else."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.runtime.private.modules import hooks_of

# Their code and their hooks change no activation behind autograd's back.
_LIBRARIES = frozenset(
    "torch transformers diffusers kernels peft accelerate deepspeed bitsandbytes torchao".split()
)
# Where offloading by `device_map` keeps the class's bound forward, and where it leaves it after.
BOUND_FORWARDS = ("_old_forward", "forward")
ACTIVATIONS_MODULE = "transformers.activations"  # whose ACT2FN makes a module for each lookup
ATTENTION_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
SDPA_MODULE = "transformers.integrations.sdpa_attention"
LOSS_FUNCTION = "loss_function"  # a property of every transformers model
_LOSSES_MODULE = "transformers.loss.loss_utils"
# `kernels` makes a helper a module. By this variable, it passes each call on to the calling
# layer's own copy, which may have been given a kernel.
KERNEL_ROUTES = "_ACTIVE_KERNEL_FUNCS"
# Of a module's `__dict__`: whether it says that it is a linear layer, as GPT-2's `Conv1D` does too.
IS_LINEAR = "'in_features' in {0} or 'nf' in {0} and 'nx' in {0}"


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def has_unknown_hooks(module: nn.Module) -> bool:
    """Whether code of a user's own sees the module's inputs or results."""
    hooks = (getattr(hook, "func", hook) for hook in hooks_of(module))
    return not all(is_library(getattr(hook, "__module__", None)) for hook in hooks)


def routed_helper(helper: nn.Module, routes: Any) -> Any:
    """The module that a call of the helper ends in."""
    table = routes.get()
    return table[id(helper)][0] if table and id(helper) in table else helper


def is_cross_entropy(function: object) -> bool:
    """Whether it is transformers' own loss for language models, with no patch."""
    if getattr(function, "__name__", None) not in ("ForCausalLMLoss", "ForMaskedLMLoss"):
        return False
    scope = getattr(function, "__globals__", {})
    inner = getattr(scope.get("fixed_cross_entropy"), "__globals__", None)
    return scope.get("__name__") == _LOSSES_MODULE and inner is scope


def loss_function_of(model: nn.Module) -> object:
    """What that property would give, without its warning."""
    table = getattr(sys.modules.get(_LOSSES_MODULE), "LOSS_MAPPING", {})
    default = table.get(getattr(model, "loss_type", None), table.get("ForCausalLM"))
    return getattr(model, "_loss_function", default)


def whole_shape(parameter: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter between its module's calls, and notes its shape."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()`, or a compiled `forward` on the instance."""
    state = vars(module)
    compiled = hasattr(state.get("forward"), "_torchdynamo_orig_callable")
    return (
        compiled
        or "_orig_mod" in state.get("_modules", ())
        or bool(state.get("_compiled_call_impl"))
    )
