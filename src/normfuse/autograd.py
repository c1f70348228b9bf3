"""Gradients of a kernel call in eager mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import reference
from normfuse.backends.plan import Plan, keeps_n
from normfuse.ops.declaration import Spec
from normfuse.runtime.private.calls import direct_apply, has_storage, observed


class FusedNorm(torch.autograd.Function):
    """Returns y, or (y, kept) for an add norm. `Plan` says what is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        input_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        plan: Plan,
    ) -> Tensor | tuple[Tensor, Tensor]:
        y, kept, stats = plan.forward(input, residual, input_bias, weight, bias, seed, None, True)
        ctx.plan = plan
        if kept is None:
            ctx.save_for_backward(input, stats, weight, seed)
            return y
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(kept, stats, weight, seed)
        return y, kept

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dkept: Tensor | None = None) -> Any:
        kept, stats, weight, seed = ctx.saved_tensors
        plan, needs = ctx.plan, ctx.needs_input_grad[:5]
        if (
            dy is not None
            and readable(dy)
            and (dkept is None or (readable(dkept) and not plan.keeps_n))
            and not torch.is_grad_enabled()
            and not observed()
        ):
            grads = plan.backward(dy, dkept, kept, stats, weight, seed, needs)
        else:
            grads = differentiable_backward(plan.spec, dy, dkept, kept, stats, weight, seed, needs)
        return *grads, None, None


fused_norm = direct_apply(FusedNorm)


def differentiable_backward(
    spec: Spec,
    dy: Tensor | None,
    dkept: Tensor | None,
    kept: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Backward in torch operations, from what the forward kernel kept."""
    if keeps_n(spec):
        # To autograd, the kept n is (h - constant) * constant. Undoing the factor gives h, up to
        # a shift that the norm ignores and still linked to the inputs, so every derivative holds.
        rstd = stats.detach()[0].view(*kept.shape[:-1], 1)
        kept = kept / rstd
        dkept = None if dkept is None else dkept * rstd
    return reference.backward(spec, dy, dkept, kept, weight, seed, needs)


def readable(gradient: Tensor) -> bool:
    """Whether a gradient's values are simply the bytes at its address."""
    return (
        type(gradient) is Tensor
        and has_storage(gradient)
        and (
            gradient.data_ptr() != 0 or gradient.numel() == 0
        )  # autograd's lazy zeros have no bytes
        and not gradient.is_neg()
    )
