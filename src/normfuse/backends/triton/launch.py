"""Grids, scratch buffers and launches."""

import math

import torch
import triton.language as tl
from torch import Tensor

from normfuse.backends.plan import Plan
from normfuse.backends.triton import backward, forward, tuning
from normfuse.backends.triton.activate import activate
from normfuse.backends.triton.launcher import Launcher
from normfuse.layout import row_stride
from normfuse.ops import dropout
from normfuse.ops.declaration import ActivationSpec, Spec

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_AXES = {"samples": (0, 1), "groups": (1, 0), "channels": (0, 2)}  # of a sample, and of a row


class TritonPlan(Plan):
    def __init__(self, spec: Spec, device: torch.device, phase: str, gpu: tuning.Gpu) -> None:
        super().__init__(spec, device, phase)
        self._axes, channels = _AXES.get(spec.layout), spec.layout == "channels"
        self._unit = 1 if channels else math.gcd(spec.width, 8)
        mask = (dropout.threshold(spec.dropout_p), dropout.scale(spec.dropout_p))
        self._scalars = (spec.alpha, spec.weight_offset, *mask)
        self._flags = (spec.center, self.keeps_n, channels, spec.gate)
        self._rounding = _TYPES[spec.input_dtype if spec.round_before_weight else torch.float32]

        self._forward = Launcher(forward.forward, tuning.forward_tile(spec), device, gpu)
        self._means = Launcher(backward.row_means, tuning.means_tile(spec), device, gpu)
        self._backward = Launcher(backward.backward, tuning.backward_tile(spec, gpu), device, gpu)
        self._finish = Launcher(backward.finish, tuning.finish_tile(spec, gpu), device, gpu)
        self._chunks = _ceil_div(spec.width, self._backward.tile.block)
        self._one_each = max(1, gpu.processors // self._chunks)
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
        spec, tile = self.spec, self._forward.tile
        samples, rows = self._extent(input)
        if self._axes is None and spec.gate == "none":  # the other forms are always validated
            self._check(input, residual, input_bias=input_bias, weight=weight, bias=bias)
        if samples * rows == 0:
            return
        unit, strides = self._strides(input, residual, y)
        parameters = _dense(input_bias), _dense(weight), _dense(bias)
        self._forward(
            (_ceil_div(rows, tile.rows), samples, 1),
            (input, residual, *parameters, seed, y, kept, stats),
            (rows, *strides, spec.eps, *self._scalars),
            (unit, spec.width, tile.rows, tile.block, *self._flags, self._rounding, self.phase),
        )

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
        spec, tile, width = self.spec, self._backward.tile, self.spec.width
        samples, rows = self._extent(dy)
        wanted = [grad is not None for grad in grads]
        sums = [grad for grad in grads[2:] if grad is not None]
        if samples * rows == 0:
            for grad in sums:
                grad.zero_()
            return
        inputs = (dy, dh, kept, stats, _dense(weight), bias)
        unit, strides = self._strides(dy, dh, kept)

        means = None if self.phase == "whole" else stats[3:]
        if self.phase == "measure" or (means is None and self._chunks > 1 and any(wanted[:3])):
            means = self.floats.new_empty(samples, 2, rows) if means is None else means
            shape = self._means.tile
            self._means(
                (_ceil_div(rows, shape.rows), samples, 1),
                (*inputs, means),
                (rows, *strides, spec.weight_offset),
                (unit, width, shape.rows, shape.block, *self._flags),
            )
        if self.phase == "measure":
            return

        programs = self._programs(_ceil_div(rows, tile.rows), samples)
        partials = self.floats.new_empty(len(sums), samples, programs, width) if sums else None
        flags = (*self._flags, tile.stages, self._rounding, *wanted[2:])
        self._backward(
            (programs * self._chunks, samples, 1),
            (*inputs, means, seed, grads[0], grads[1], partials),
            (rows, *strides, *self._scalars),
            (unit, width, tile.rows, tile.block, *flags),
        )
        if partials is not None:
            shared = spec.layout == "channels"  # its samples have the same parameters
            _add_up(self._finish, partials.flatten(1, 2)[:, None] if shared else partials, sums)

    def _programs(self, tiles: int, samples: int) -> int:
        """How many backward programs share a sample's rows. Each one costs a row of partials."""
        one_each = _ceil_div(self._one_each, samples)
        wave = one_each * self._backward.tile.resident
        if tiles < 8 * wave:  # at least eight tiles a program, once every processor has one
            return max(min(tiles, one_each), tiles // 8)
        # Whole waves, as few as accuracy allows.
        return wave * _ceil_div(tiles, wave * self._longest_chain)

    def _check(self, input: Tensor, residual: Tensor | None, **parameters: Tensor | None) -> None:
        shape = (self.spec.width,)
        if input.shape[-1:] != shape or (residual is not None and residual.device != self.device):
            raise ValueError(f"normfuse: expected rows of {shape} on {self.device}")
        for name, tensor in parameters.items():
            if tensor is None:
                continue
            if tensor.shape != shape or tensor.device != self.device or not tensor.data_ptr():
                raise ValueError(
                    f"normfuse: expected {name} to have storage for {shape} on {self.device}"
                )

    def _extent(self, tensor: Tensor) -> tuple[int, int]:
        """The number of samples or groups, and of rows in each."""
        if self._axes is None:
            return 1, tensor.numel() // self.spec.width
        return tensor.shape[self._axes[0]], tensor.shape[self._axes[1]]

    def _strides(self, *tensors: Tensor | None) -> tuple[int, list[int | None]]:
        """The largest unit, up to one vector, that divides every stride; and those in units.

        First comes each tensor's stride between rows, and then each one's between samples.
        """
        if self._axes is None:
            width = self.spec.width
            steps = [
                width if t is None or t.is_contiguous() else row_stride(t) or 0 for t in tensors
            ]
        else:
            steps = [
                0 if t is None else t.stride(axis) for axis in self._axes[::-1] for t in tensors
            ]
        unit = math.gcd(self._unit, *steps)
        return unit, [*(step // unit for step in steps), None, None, None][:6]


class TritonActivation:
    """An `ActivationKernel`."""

    def __init__(self, spec: ActivationSpec, device: torch.device, gpu: tuning.Gpu) -> None:
        self._spec = spec
        self._mask = (dropout.threshold(spec.dropout_p), dropout.scale(spec.dropout_p))
        self._activate = Launcher(activate, tuning.activation_tile(spec), device, gpu)
        self._finish = Launcher(backward.finish, tuning.finish_tile(spec, gpu), device, gpu)
        self._chunks = _ceil_div(spec.width, self._activate.tile.block)
        self._most_partials = max(1, 4 * gpu.processors // self._chunks)

    def __call__(
        self,
        input: Tensor,
        bias: Tensor | None,
        seed: Tensor | None,
        dy: Tensor | None,
        output: Tensor,
        dbias: Tensor | None,
    ) -> None:
        tile, width = self._activate.tile, self._spec.width
        rows = input.numel() // width
        programs, partials = max(1, _ceil_div(rows, tile.rows)), None
        if dbias is not None:
            programs = min(programs, self._most_partials)
            partials = input.new_empty(1, 1, programs, width, dtype=torch.float32)
        self._activate(
            (programs * self._chunks, 1, 1),
            (input, _dense(bias), seed, dy, output, partials),
            (rows, *self._mask),
            (self._spec.function, width, tile.rows, tile.block),
        )
        if partials is not None and dbias is not None:
            _add_up(self._finish, partials, [dbias])


def _add_up(finish: Launcher, partials: Tensor, sums: list[Tensor]) -> None:
    (count, samples, programs, width), tile = partials.shape, finish.tile
    finish(
        (_ceil_div(width, tile.block), samples, count),
        (partials, *sums, None, None)[:4],
        (programs,),
        (width, tile.rows, tile.block),
    )


def _dense(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
