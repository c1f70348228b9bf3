"""torch's private API for the losses: who else holds a tensor's memory, and a device's own assert.

On a torch without one of these names nothing is overwritten, and labels are checked on the host.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

# No public call counts the tensors that share a storage.
_use_count = getattr(torch._C, "_storage_Use_Count", None)
# Any public test of a value waits for the device.
_assert_async = getattr(torch, "_assert_async", None)


def take_saved(ctx: Any) -> list[Any]:
    """In backward, a new alias of each saved tensor. Unless the graph is retained, it lets go."""
    aliases = [None if tensor is None else tensor.detach() for tensor in ctx.saved_tensors]
    # torch's compiler frees what it saved in this way.
    getattr(ctx, "maybe_clear_saved_tensors", bool)()
    return aliases


def hooks_of(tensor: Tensor) -> Any:
    """The table that will hold the tensor's gradient hooks, which outlive the tensor."""
    tensor.register_hook(bool).remove()
    return getattr(tensor, "_backward_hooks", True)


def is_alone(tensor: Tensor) -> bool:
    """Whether nothing but this tensor can reach its memory."""
    if _use_count is None or _holders(tensor) != _holders_of_a_new_tensor():
        return False
    storage = tensor.untyped_storage()
    # Memory that numpy, DLPack or a file has lent cannot be resized.
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def _holders(tensor: Tensor) -> tuple[int, int]:
    """Tensors count in the first. All that hold the storage's Python object count there as one."""
    assert _use_count is not None
    storage = tensor.untyped_storage()
    return _use_count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _holders_of_a_new_tensor() -> tuple[int, int]:
    return _holders(torch.empty(1, device="cpu"))


def assert_on_device(condition: Tensor, message: str) -> None:
    """On the CPU it raises RuntimeError. A GPU stops when it gets there, as in torch's own loss."""
    if _assert_async is not None:
        _assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)
