"""`save_output`: backward works n out from y, which the next layer keeps anyway.

    n = (y - bias) / (weight + weight_offset)

That multiplies y's rounding error by about 1 + |bias / gain|, and fails for a gain of zero. Past
the limits below, the CPU keeps the norm's own tensor after all. A GPU cannot look at the weight
without waiting for it, so there the gradients become NaN.
"""

import math
from typing import Any

import torch
from torch import Tensor

from normfuse import backends, reference
from normfuse.autograd import fused_norm, readable
from normfuse.backends.plan import Plan, stats_planes
from normfuse.layout import as_rows
from normfuse.ops.declaration import Operands, Spec
from normfuse.runtime.private.calls import direct_apply, observed

_LARGEST_BIAS = {4: 1024, 2: 16}  # in gains, by the bytes of y's type
_SMALLEST_GAIN = 16  # in the smallest normal numbers of y's type


def norm(
    backend: str, plan: Plan, operands: Operands, seed: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    weight, bias = operands[3:]
    if backend == "cpu" and not _recoverable(plan, weight, bias).all():
        results = fused_norm(*operands, seed, plan)
        return (results, None) if operands[1] is None else results
    y, h, _ = _apply(*operands, seed, plan, backend)
    return y, h


def _recoverable(plan: Plan, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """For each column, whether y determines n well enough."""
    spec = plan.spec
    gain = _gain(plan, None if weight is None else weight.detach()).abs()
    least = torch.finfo(spec.out_dtype).smallest_normal * _SMALLEST_GAIN
    if bias is None:
        return gain >= least
    return gain >= (bias.detach().float().abs() / _LARGEST_BIAS[spec.out_dtype.itemsize]).clamp(
        least
    )


def _gain(plan: Plan, weight: Tensor | None) -> Tensor:
    if weight is None:
        return plan.floats.new_ones(plan.spec.width)
    return weight.float() + plan.spec.weight_offset


class FromOutput(torch.autograd.Function):
    """Returns y, h or None, and the statistics, through which higher derivatives reach h."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        input, residual, input_bias, weight, bias, seed, plan, backend = arguments
        spec: Spec = plan.spec
        input, residual = as_rows(input), None if residual is None else as_rows(residual)
        y = input.new_empty(input.shape, dtype=spec.out_dtype)
        h = torch.empty_like(y, dtype=spec.sum_dtype) if spec.return_sum else None
        stats = plan.floats.new_empty(stats_planes(spec), input.numel() // spec.width)
        plan.launch_forward(input, residual, input_bias, weight, bias, seed, y, h, stats)
        ctx.plan = backends.plan(backend, spec._replace(from_output=True), plan.device)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(y, stats, weight, bias, seed)
        return y, h, stats

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None, dstats: Tensor | None) -> Any:
        y, stats, weight, bias, seed = ctx.saved_tensors
        plan, needs = ctx.plan, ctx.needs_input_grad[:5]
        origin = torch.where(
            _recoverable(plan, weight, bias), 0.0 if bias is None else bias.float(), math.nan
        ).float()
        direct = dstats is None and not (torch.is_grad_enabled() or observed())
        if direct and dy is not None and readable(dy) and (dh is None or readable(dh)):
            grads = plan.backward(dy, dh, y, stats[:1], weight, seed, needs, bias=origin)
        else:
            n, rstd = (y - origin) / _gain(plan, weight), stats[0].view(*y.shape[:-1], 1)
            if dstats is not None:  # the derivative of rstd by h is -rstd^2 n / width
                through = dstats[0].view(rstd.shape) * rstd * rstd * n / -y.shape[-1]
                dh = through if dh is None else dh + through
            grads = reference.backward_from(plan.spec, dy, dh, n, 1 / rstd, weight, seed, needs)
        return *grads, None, None, None


_apply = direct_apply(FromOutput)
