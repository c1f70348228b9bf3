"""Strides: which layouts the kernels read in place, and when two tensors share memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from normfuse.backends.rows import row_stride


def as_elementwise(y: Tensor, x: Tensor) -> Tensor:
    """The contiguous `y`, with the strides that an elementwise operation on `x` would give it."""
    if not isinstance(x, Tensor) or x.is_contiguous():  # fx's proxies have no strides
        return y
    ordered = torch.empty_like(x, dtype=y.dtype)
    return y if ordered.is_contiguous() else ordered.copy_(y)


def as_rows(tensor: Tensor, contiguous: Callable[[Tensor], Tensor]) -> Tensor:
    """The tensor itself if it has a row stride, or else the smallest copy that has one."""
    if tensor.is_contiguous() or row_stride(tensor) is not None:
        return tensor
    # One row repeated, as the gradient of a sum is.
    if tensor.numel() > tensor.shape[-1] and not any(tensor.stride()[:-1]):
        return tensor[(0,) * (tensor.ndim - 1)].contiguous().expand(tensor.shape)
    return contiguous(tensor)


def as_dense_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if its last dimension is the innermost, or else a contiguous copy."""
    *leading, last = tensor.stride()
    return tensor if last == 1 and 1 not in leading else tensor.contiguous()


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether both tensors keep each index at the same bytes."""
    return (
        a.data_ptr() == b.data_ptr()
        and a.itemsize == b.itemsize
        and a.shape == b.shape
        and _steps(a) == _steps(b)
    )


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two indices may lead to one element, as in an expanded tensor."""
    reach = tensor.itemsize
    for step, size in sorted(_steps(tensor)):
        if step < reach:
            return tensor.numel() > 0
        reach += step * (size - 1)
    return False


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the tensors may share a byte. Interleaved slices, such as q and k of qkv, do not."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    offset = b.data_ptr() - a.data_ptr()
    if a.is_contiguous() and b.is_contiguous():
        return -b.nbytes < offset < a.nbytes
    return _collide(offset, _by_step(a), _by_step(b))


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The step in bytes and the size of each dimension that has more than one index."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.itemsize, size) for stride, size in pairs if size > 1]


def _by_step(tensor: Tensor) -> list[tuple[int, int]]:
    """`_steps`, widest first, with an element's own bytes as the last dimension."""
    return sorted([pair for pair in _steps(tensor) if pair[0]] + [(1, tensor.itemsize)])[::-1]


def _collide(offset: int, a: list[tuple[int, int]], b: list[tuple[int, int]]) -> bool:
    """Whether layout `b`, starting `offset` bytes after `a`, meets it."""
    reach_a, reach_b = (sum(step * (size - 1) for step, size in dims) for dims in (a, b))
    if offset > reach_a or -offset > reach_b:
        return False
    step = max(dims[0][0] if dims else 1 for dims in (a, b))
    if step == 1:
        return True
    # Peel off the widest step, and try each shift along it that brings the remainders within reach.
    last_a, last_b = (dims[0][1] - 1 if dims[0][0] == step else 0 for dims in (a, b))
    lowest = max(-last_a, -((reach_b - last_b * step + offset) // step))
    highest = min(last_b, (reach_a - last_a * step - offset) // step)
    rest_a, rest_b = a[1:] if last_a else a, b[1:] if last_b else b
    return any(_collide(offset + k * step, rest_a, rest_b) for k in range(lowest, highest + 1))
