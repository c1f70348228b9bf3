"""Grids, scratch buffers and launches."""

import math
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from normfuse import dropout
from normfuse.backends.plan import Plan
from normfuse.backends.triton import backward, forward, tuning
from normfuse.layout import row_stride
from normfuse.spec import Spec

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Launcher:
    """Launches one kernel, whose arguments are tensors, then scalars, then constants.

    Triton takes longer to find the compiled variant for a call than a small norm takes to run. So
    the variants for aligned tensors are remembered here, by all that tells them apart in one plan.
    """

    def __init__(self, kernel: Any, warps: int, device: torch.device) -> None:
        self.kernel = kernel
        # Left to the compiler, fused multiply-adds would fall differently in each variant, and a
        # row's bits would depend on which gradients are wanted. The kernels spell them out.
        self.options = {"num_warps": warps, "enable_fp_fusion": False}
        self._index = device.index
        self._variants: dict[object, Any] = {}

    def __call__(
        self,
        grid: tuple[int, int, int],
        tensors: tuple[Tensor | None, ...],
        scalars: tuple[float, ...],
        constants: tuple[object, ...],
        variant: object,
    ) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        aligned = math.gcd(16, *filter(None, addresses)) == 16
        compiled = self._variants.get(variant) if aligned else None
        if compiled is not None and torch.cuda.current_device() == self._index:
            stream = triton.runtime.driver.active.get_current_stream(self._index)
            compiled[grid](*addresses, *scalars, *constants, stream=stream)
            return
        with nullcontext() if self._index is None else torch.cuda.device(self._index):
            compiled = self.kernel[grid](*tensors, *scalars, *constants, **self.options)
        if aligned:
            self._variants[variant] = compiled  # None from the interpreter


class TritonPlan(Plan):
    def __init__(self, spec: Spec, device: torch.device, gpu: tuning.Gpu) -> None:
        super().__init__(spec, device)
        self._unit = math.gcd(spec.width, 8)
        mask = (dropout.threshold(spec.dropout_p), dropout.scale(spec.dropout_p))
        self._scalars = (spec.alpha, spec.weight_offset, *mask)
        self._flags = (spec.center, self.keeps_n)
        self._rounding = _TYPES[spec.input_dtype if spec.round_before_weight else torch.float32]

        self._forward_tile = tuning.forward_tile(spec, gpu)
        self._backward_tile = tuning.backward_tile(spec, gpu)
        self._means_tile = tuning.means_tile(spec, gpu)
        self._finish_tile = tuning.finish_tile(spec, gpu)
        self._forward = Launcher(forward.forward, self._forward_tile.warps, device)
        self._backward = Launcher(backward.backward, self._backward_tile.warps, device)
        self._means = Launcher(backward.row_means, self._means_tile.warps, device)
        self._finish = Launcher(backward.finish, self._finish_tile.warps, device)

        self._chunks = _ceil_div(spec.width, self._backward_tile.block)
        self._wave = max(1, gpu.processors * self._backward_tile.resident // self._chunks)
        self._longest_chain = tuning.longest_chain(spec)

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
        spec, tile = self.spec, self._forward_tile
        rows = input.numel() // spec.width
        self._check(input, residual, input_bias=input_bias, weight=weight, bias=bias)
        if rows == 0:
            return
        unit, pitches = self._pitches(input, residual, y)
        self._forward(
            (_ceil_div(rows, tile.rows), 1, 1),
            (input, residual, _dense(input_bias), _dense(weight), _dense(bias), seed, y, kept, stats),
            (rows, *pitches, spec.eps, *self._scalars),
            (unit, spec.width, tile.rows, tile.block, *self._flags, self._rounding, tile.mode),
            variant=(unit, stats is None),
        )

    def launch_backward(
        self,
        dy: Tensor,
        dh: Tensor | None,
        kept: Tensor,
        stats: Tensor,
        weight: Tensor | None,
        seed: Tensor | None,
        grads: list[Tensor | None],
    ) -> None:
        spec, tile, width = self.spec, self._backward_tile, self.spec.width
        rows = dy.numel() // width
        wanted = tuple([grad is not None for grad in grads])
        sums = [grad for grad in grads[2:] if grad is not None]
        if rows == 0:
            for grad in sums:
                grad.zero_()
            return
        weight = _dense(weight)
        unit, pitches = self._pitches(dy, dh, kept)

        means = None
        if self._chunks > 1 and any(wanted[:3]) and not tile.mode:
            means = self._scratch(2 * rows)
            self._means(
                (rows, 1, 1),
                (dy, kept, stats, weight, means),
                (rows, pitches[0], pitches[2], spec.weight_offset),
                (unit, width, self._means_tile.block, *self._flags),
                variant=unit,
            )

        # Whole waves of programs, as few as accuracy allows: each one costs a row of partials.
        tiles = _ceil_div(rows, tile.rows)
        programs = min(tiles, self._wave * _ceil_div(tiles, self._wave * self._longest_chain))
        partials = self._scratch(len(sums) * programs * width) if sums else None
        shape = (unit, width, tile.rows, tile.block, tile.stages)
        self._backward(
            (programs * self._chunks, 1, 1),
            (dy, dh, kept, stats, weight, seed, means, grads[0], grads[1], partials),
            (rows, *pitches, *self._scalars),
            (*shape, *self._flags, self._rounding, *wanted[2:], tile.mode),
            variant=(unit, wanted, dh is None),
        )
        if sums:
            tile = self._finish_tile
            self._finish(
                (_ceil_div(width, tile.block), len(sums), 1),
                (partials, *sums, None, None)[:4],
                (programs,),
                (width, tile.rows, tile.block),
                variant=wanted,
            )

    def _check(self, input: Tensor, residual: Tensor | None, **parameters: Tensor | None) -> None:
        shape = (self.spec.width,)
        if input.shape[-1:] != shape or (residual is not None and residual.device != self.device):
            raise ValueError(f"normfuse: expected rows of {shape} on {self.device}")
        for name, tensor in parameters.items():
            if tensor is None:
                continue
            if tensor.shape != shape or tensor.device != self.device or not tensor.data_ptr():
                raise ValueError(f"normfuse: expected {name} to have storage for {shape} on {self.device}")

    def _pitches(self, *tensors: Tensor | None) -> tuple[int, list[int]]:
        """The largest unit, up to one vector, that divides every row stride; and those in units."""
        unit, width = self._unit, self.spec.width
        strides = [width if t is None or t.is_contiguous() else row_stride(t) or 0 for t in tensors]
        unit = math.gcd(unit, *strides)
        return unit, [stride // unit for stride in strides]

    def _scratch(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.float32, device=self.device)


def _dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
