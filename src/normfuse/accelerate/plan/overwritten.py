"""Tensors that a forward is known to change in place later, which a kernel must not save.

Stock code often saves a copy by chance, as Llama's norm does by casting to float32.
"""

import weakref

import torch
from torch import Tensor

from normfuse.accelerate.swap import served

# By storage, so that views count too.
_marked = weakref.WeakSet[torch.UntypedStorage]()


def mark(tensor: Tensor) -> None:
    _marked.add(tensor.untyped_storage())


def is_marked(tensor: Tensor) -> bool:
    if not torch.is_grad_enabled() or not _marked:
        return False
    return served(tensor) and tensor.untyped_storage() in _marked


def safe_to_save(tensor: Tensor) -> Tensor:
    return tensor.clone() if torch.is_grad_enabled() and is_marked(tensor) else tensor
