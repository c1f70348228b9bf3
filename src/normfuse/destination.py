"""The `out` argument: what it may share memory with, and when a kernel can fill it directly."""

import torch
from torch import Tensor

from normfuse import layout
from normfuse.ops.declaration import OPERAND_NAMES, Operands


def check(name: str, out: Tensor, operands: Operands) -> None:
    if layout.overlaps_itself(out):
        raise ValueError(
            f"{name}: out has strides {out.stride()} for shape {tuple(out.shape)}, "
            "expected each element at its own address"
        )
    for argument, tensor in zip(OPERAND_NAMES, operands, strict=True):
        if tensor is None or not layout.overlap(out, tensor):
            continue
        if argument not in ("input", "residual") or not layout.same_elements(out, tensor):
            raise ValueError(
                f"{name}: out overlaps {argument}, "
                "expected separate memory, or exactly that of input or residual"
            )


def writable(out: Tensor, dims: int) -> Tensor | None:
    """`out` as the kernels can fill it, or None if it needs torch's `copy_` and its checks."""
    if out.is_neg() or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return None
    if dims > 1:
        return out.flatten(-dims) if out.is_contiguous() else None
    return None if layout.row_stride(out) is None else out
