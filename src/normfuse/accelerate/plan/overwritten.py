"""Tensors that a forward is known to change in place later, which a kernel must not save.

Stock code often saves a copy by chance, as Llama's norm does by casting to float32.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from normfuse.accelerate.plan.devices import is_supported

marked: dict[int, object] = {}  # by the id of a live storage, so that views count too


def mark(value: Any) -> Any:
    if torch.is_grad_enabled() and is_supported(value):
        key = id(storage := value.untyped_storage())
        marked[key] = weakref.ref(storage, functools.partial(marked.pop, key))
    return value


def safe_to_save(tensor: Tensor) -> Tensor:
    """A tensor from inference mode cannot be saved either."""
    if not torch.is_grad_enabled():
        return tensor
    unsafe = tensor.is_inference() or (marked and id(tensor.untyped_storage()) in marked)
    return tensor.clone() if unsafe else tensor
