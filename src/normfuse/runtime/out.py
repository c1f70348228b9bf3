"""The `out` argument: what it may share memory with, and when a kernel can fill it directly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normfuse.backends.rows import row_stride
from normfuse.ops.declaration import Operand, Operands
from normfuse.runtime import strides


def check(function: str, out: Tensor, declared: Sequence[Operand], operands: Operands) -> None:
    dense = out.is_contiguous()
    if not dense and strides.overlaps_itself(out):
        raise ValueError(
            f"{function}: out has strides {out.stride()} for shape {tuple(out.shape)}, "
            "expected each element at its own address"
        )
    start, size = out.data_ptr(), out.nbytes
    for index, tensor in enumerate(operands):
        if tensor is None:
            continue
        ahead = tensor.data_ptr() - start
        if dense and (ahead >= size or (-ahead >= tensor.nbytes and tensor.is_contiguous())):
            continue
        name, per, *_ = declared[index]
        if per == "element" and (tensor is out or strides.same_elements(out, tensor)):
            continue
        if strides.overlap(out, tensor):
            whole = [each.name for each in declared if each.per == "element"]
            raise ValueError(
                f"{function}: out overlaps {name}, "
                f"expected separate memory, or exactly that of {' or '.join(whole)}"
            )


def writable(out: Tensor, layout: str, folded: bool) -> bool:
    """Whether a kernel can fill `out`. If not, it needs torch's `copy_` and its checks."""
    if out.requires_grad and torch.is_grad_enabled():
        return False
    if out.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if layout == "strided":
        return out.stride(-1) == 1
    return out.is_contiguous() or (not folded and row_stride(out) is not None)
