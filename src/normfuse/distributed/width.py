"""A norm of rows whose columns lie on several ranks.

Each rank measures its own part, the ranks exchange a few floats a row, and each finishes its part.
With w the share of a row's columns that a rank holds:

    forward     mean = sum(w * its mean)
                variance = sum(w * (its variance + (its mean - mean) ** 2))
    backward    mean(g) = sum(w * its mean(g)), and the same for g * n
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse import backends, reference
from normfuse.autograd import readable
from normfuse.distributed import groups
from normfuse.distributed.groups import Group
from normfuse.layout import as_rows
from normfuse.ops.declaration import Operands, Spec

_PHASES = ("measure", "apply")


def norm(
    backend: str, spec: Spec, operands: Operands, seed: Tensor | None, group: Group
) -> tuple[Tensor, Tensor | None]:
    """y and h for this rank's `spec.width` columns, which may be none."""
    if backend == "reference":
        return reference.forward(spec, *operands, seed, lambda h: _normalize(spec, h, group))
    train = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    y, h = _Kernels.apply(*operands, seed, spec, backend, group, train)
    return y, h


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        input, residual, input_bias, weight, bias, seed, spec, backend, group, train = arguments
        rows = math.prod(input.shape[:-1])
        if spec.width:
            measure, apply = (backends.plan(backend, spec, input.device, p) for p in _PHASES)
            input, residual = as_rows(input), None if residual is None else as_rows(residual)
            operands = (input, residual, input_bias, weight, bias, seed)
            y, kept, stats = measure.forward(*operands, None, train)
            assert stats is not None
        else:
            y, kept = (torch.empty_like(input, dtype=t) for t in (spec.out_dtype, spec.sum_dtype))
            stats = input.new_zeros(5, rows, dtype=torch.float32)

        message = _message(stats[: 3 if spec.center else 1], spec.width)
        messages = [torch.empty_like(message) for _ in range(groups.size(group))]
        dist.all_gather(messages, message, group)
        mean, variance, width = _combined(torch.stack(messages), spec.center)
        stats[0] = 1 / reference.deviation(variance.float(), spec.eps)
        # As in the kernels, only a mean that exceeds the spread needs two floats.
        stats[1] = torch.where(mean * mean < variance, 0, mean)
        stats[2] = mean - stats[1]
        if spec.width:
            apply.launch_forward(*operands, y, kept, stats)

        ctx.call = spec, backend, group
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input if residual is None else kept, stats, weight, seed, width)
        return y, kept if spec.return_sum else None

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "normfuse: the width-sharded kernels have no second derivative; "
                "for create_graph=True, make the call under use_backend('reference')"
            )
        kept, stats, weight, seed, width = ctx.saved_tensors
        (spec, backend, group), needs = ctx.call, ctx.needs_input_grad[:5]
        dy = torch.zeros_like(kept, dtype=spec.out_dtype) if dy is None else _plain(dy)
        stats = stats.clone(memory_format=torch.contiguous_format)
        if spec.width:
            measure, apply = (backends.plan(backend, spec, dy.device, p) for p in _PHASES)
            dy, kept = as_rows(dy), as_rows(kept)
        if any(needs[:3]):
            if spec.width:
                measure.launch_backward(dy, None, kept, stats, weight, *[None] * 7)
            means = stats[3 if spec.center else 4 :].mul_(spec.width / width)
            dist.all_reduce(means, group=group)
        if spec.width:
            dh = None if dh is None else _plain(dh)
            grads = apply.backward(dy, dh, kept, stats, weight, seed, needs)
        else:
            empties = (dy, dy, *[dy.new_empty(0)] * 3)
            grads = [each if need else None for each, need in zip(empties, needs, strict=True)]
        return *grads, *[None] * 5


def _plain(gradient: Tensor) -> Tensor:
    if readable(gradient):
        return gradient
    return torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device).copy_(gradient)


def _message(moments: Tensor, width: int) -> Tensor:
    """The variance of each row, for LayerNorm its shift and offset, and last this rank's width."""
    return torch.cat([moments.flatten(), moments.new_full((1,), width)])


def _combined(messages: Tensor, center: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The whole rows' mean and variance in float64, and their width, from each rank's message."""
    moments, widths = messages.double().split([messages.shape[1] - 1, 1], 1)
    widths = widths.detach()
    width = widths.sum()
    if not center:
        variance = (widths * moments).sum(0) / width
        return torch.zeros_like(variance), variance, width
    variances, shifts, offsets = moments.tensor_split(3, 1)
    mean = (widths * (shifts + offsets)).sum(0) / width
    spreads = variances.clamp(min=0) + (shifts - mean + offsets).square()
    return mean, (widths * spreads).sum(0) / width, width


def _normalize(spec: Spec, h: Tensor, group: Group) -> Tensor:
    """The same in torch operations, which have derivatives of any order."""
    c = h
    shift = offset = variance = h.sum(-1, keepdim=True) * 0  # of a rank with no columns
    if spec.width:
        c, shift, offset = reference.centered(h) if spec.center else (c, shift, offset)
        variance = (c * c).mean(-1, keepdim=True)
    moments = torch.stack([variance, shift, offset]) if spec.center else variance
    rank, message = groups.rank(group), _message(moments, spec.width)
    slots = torch.nn.functional.pad(message[None], (0, 0, rank, groups.size(group) - 1 - rank))
    mean, whole, _ = _combined(_Sum.apply(slots, group), spec.center)
    if spec.center:
        c = c + (shift.double() - mean.view(shift.shape) + offset).to(h.dtype)
    return c / reference.deviation(whole.view(variance.shape).to(h.dtype), spec.eps)


class _Sum(torch.autograd.Function):
    """The sum over ranks, of which every rank makes its own use."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient, ctx.group), None
