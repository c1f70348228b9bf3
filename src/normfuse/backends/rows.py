"""The layout that every kernel reads and writes in place."""

from torch import Tensor


def row_stride(tensor: Tensor) -> int | None:
    """The distance between rows, or None unless each row is dense and all are evenly spaced."""
    *sizes, width = tensor.shape
    *strides, step = tensor.stride()
    if step != 1 and width > 1:
        return None
    pitch, rows = width, 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1:
            continue
        if rows == 1:
            pitch = stride
        elif stride != pitch * rows:
            return None
        rows *= size
    return pitch
