"""What every back end offers, and the part they share: allocating outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, empty_like

from normfuse.layout import as_rows
from normfuse.ops.declaration import Spec

# What a plan, or torch on the way to it, raises for an operand that does not fit.
MISFITS = (BufferError, IndexError, RuntimeError, TypeError, ValueError)

# Where a row is split between devices, each direction runs as "measure" and then as "apply". Their
# stats have five planes: rstd, shift, offset, mean(g) and mean(g * n). Forward's measure fills the
# first three for its part of the row, with the variance in place of rstd, and backward's the last
# two. Apply is given those of the whole row. In the order of csrc/call.h.
PHASES = ("whole", "measure", "apply")

# Takes input, bias, seed, dy, output and dbias; all but the bias are contiguous. Without dy it
# fills output with dropout(f(input + bias)). With dy it fills it with the gradient of input.
ActivationKernel = Callable[
    [Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor | None], None
]


class UnavailableError(RuntimeError):
    """A back end cannot serve a device or a call. The message says why."""


class Plan(ABC):
    """The kernels for one Spec on one device.

    `forward` and `backward` serve ungated rows; normfuse/shaped.py launches the other forms.
    Forward hands backward two tensors, `kept` and `stats`:

        call                    kept                     stats, one float32 plane each
        plain norm              the input itself         rstd; for LayerNorm, shift and offset
        add with return_sum     h, as returned           the same
        add without it          n, rounded to sum_dtype  rstd
        from_output             y                        rstd

    with n = (h - shift - offset) * rstd. The mean is kept as two floats because one would round
    away the spread of a row whose mean is large. Where h is never rounded, n is kept in its place:
    rounding n costs the same precision whatever the mean, and cannot overflow.
    """

    def __init__(self, spec: Spec, device: torch.device, phase: str = "whole") -> None:
        self.spec = spec
        self.phase = phase
        self.device = device
        self.keeps_n = keeps_n(spec)
        self.drops = spec.dropout_p > 0
        self._planes = stats_planes(spec) if phase == "whole" else 5
        self._out_dtype = None if spec.out_dtype == spec.input_dtype else spec.out_dtype
        self._return_sum = spec.return_sum
        self._operands = [(i, dtype) for i, dtype in enumerate(spec.operand_dtypes) if dtype]
        # `new_empty` on these is quicker than naming a dtype and a device. They own no memory,
        # which matters when a plan is first made inside a CUDA graph's pool.
        self.floats = torch.empty(0, dtype=torch.float32, device=device)
        self._empties = {i: self.floats.to(dtype) for i, dtype in self._operands}
        self._one_gradient = (
            spec.alpha == 1 and spec.dropout_p == 0 and spec.input_dtype == spec.residual_dtype
        )

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None,
        input_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        y: Tensor | None,
        train: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return y, kept (None for a plain norm) and stats. A given `y` must have a row stride."""
        if input.is_contiguous():
            if y is None:
                y = empty_like(input) if self._out_dtype is None else _empty(input, self._out_dtype)
        else:
            strided, input = input, as_rows(input)
            if y is None:
                spare = input is not strided and input.is_contiguous() and self._out_dtype is None
                y = input if spare else _empty(input, self.spec.out_dtype)
        kept = stats = None
        if residual is not None:
            if not residual.is_contiguous():
                residual = as_rows(residual)
            if train or self._return_sum:
                dtype = self.spec.sum_dtype
                kept = empty_like(y) if y.dtype is dtype and y.is_contiguous() else _empty(y, dtype)
        if train or self.phase != "whole":
            rows = input.numel() // self.spec.width
            stats = self.floats.new_empty(self._planes, rows)
        self.launch_forward(input, residual, input_bias, weight, bias, seed, y, kept, stats)
        return y, kept, stats

    def backward(
        self,
        dy: Tensor,
        dh: Tensor | None,
        kept: Tensor,
        stats: Tensor,
        weight: Tensor | None,
        seed: Tensor | None,
        needs: Sequence[bool],
        share: bool = True,
        bias: Tensor | None = None,
    ) -> list[Tensor | None]:
        """The needed gradients of input, residual, input_bias, weight and bias.

        With `share`, the first two are one tensor where they are equal, as for torch's addition.
        `bias` is for a plan that works from the output.
        """
        # A small backward is mostly Python, so contiguous operands make no further calls.
        dense = dy.is_contiguous() and kept.is_contiguous() and stats.is_contiguous()
        if not dense:
            dy, kept, stats = as_rows(dy), as_rows(kept), stats.contiguous()
        if dh is not None:
            dh = as_rows(dh)
        share = share and self._one_gradient and needs[0] and needs[1]
        grads: list[Tensor | None] = [None] * 5
        for index, dtype in self._operands:
            if not needs[index] or (share and index == 1):
                continue
            if index > 1:
                grads[index] = self._empties[index].new_empty(self.spec.width)
            else:
                grads[index] = empty_like(dy) if dense and dy.dtype is dtype else _empty(dy, dtype)
        self.launch_backward(dy, dh, kept, stats, weight, bias, seed, *grads)
        if share:
            grads[1] = grads[0]
        return grads

    @abstractmethod
    def launch_forward(
        self,
        input: Tensor,
        residual: Tensor | None,
        input_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        y: Tensor,
        kept: Tensor | None,
        stats: Tensor | None,
    ) -> None:
        """Fill y, kept and stats. y may be input or residual.

        Raises ValueError, with nothing written, for a wrong width, device or storage.
        """

    @abstractmethod
    def launch_backward(
        self,
        dy: Tensor,
        dh: Tensor | None,
        kept: Tensor,
        stats: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        *grads: Tensor | None,
    ) -> None:
        """Fill the gradients that are not None. A gated plan takes the gate in place of dh."""


def keeps_n(spec: Spec) -> bool:
    return spec.from_output or (spec.adds and not spec.return_sum)


def stats_planes(spec: Spec) -> int:
    return 3 if spec.center and not keeps_n(spec) else 1


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
