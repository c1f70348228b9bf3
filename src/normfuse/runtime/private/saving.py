"""torch's private API for what autograd saves. The public one cannot see the hooks that are on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack and unpack

_autograd: Any = torch._C._autograd
top_hooks: Callable[[bool], Hooks | None] = _autograd._top_saved_tensors_default_hooks
hooks_are_allowed: Callable[[], bool] = _autograd._saved_tensors_hooks_is_enabled
# `saved_tensors_hooks` does the same, in three times as long.
push_hooks = _autograd._push_saved_tensors_default_hooks
pop_hooks = _autograd._pop_saved_tensors_default_hooks
# `view`, for a tensor that nobody else has. Autograd takes the result for no view, as a product's.
own_view: Callable[[Tensor, torch.Size], Tensor] = torch.ops.aten._unsafe_view.default


def casts_between(source: Tensor, result: Tensor) -> list[torch.dtype] | None:
    """The dtypes through which `source` was cast to give `result`, if that is all that was done."""
    node: Any = result.grad_fn
    dtypes: list[torch.dtype] = []
    while type(node).__name__ == "ToCopyBackward0":
        dtypes.insert(0, node._input_metadata[0].dtype)
        node, place = node.next_functions[0]
        if node is source.grad_fn and place == source.output_nr:
            return dtypes
    return None
