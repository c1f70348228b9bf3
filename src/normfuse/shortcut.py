"""The shortest route: a plain norm of a CPU tensor, with options and a dtype that were seen before.

On one row, torch's own call takes under 6 µs, of which allocating and the kernel need 3. The plan
lookup in `dispatch` would lose to it. Here the compiled library checks shapes, devices and the
parameters' dtypes, which leaves Python very little to ask.
"""

from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from normfuse import reference
from normfuse.autograd import readable
from normfuse.backends import forced, forcing
from normfuse.backends.cpu import CpuPlan
from normfuse.backends.plan import MISFITS, Plan
from normfuse.ops.declaration import KERNEL_DTYPES, torch_out_dtype
from normfuse.runtime.private.calls import direct_apply, observed

_plans: dict[torch.dtype, dict[object, CpuPlan]] = {dtype: {} for dtype in KERNEL_DTYPES}
_PLAIN = frozenset((Tensor, Parameter))
_SMALL = 1 << 17  # elements
_MISSES = (KeyError, *MISFITS)


def run(request: tuple[Any, ...], input: Tensor, weight: Any, bias: Any) -> Tensor | None:
    """y, or None if the call needs the usual route."""
    if (
        is_dynamo_compiling()
        or type(input) is not Tensor
        or not input.is_cpu
        or observed()
        or input.is_neg()
        or (weight is not None and (type(weight) not in _PLAIN or weight.is_neg()))
        or (bias is not None and (type(bias) not in _PLAIN or bias.is_neg()))
        or (forcing and forced.name not in (None, "cpu"))
    ):
        return None
    try:
        plan = _plans[input.dtype][request]
        if not input.is_contiguous():
            return None
        if is_grad_enabled() and (
            input.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
        ):
            dtypes = (
                None if weight is None else weight.dtype,
                None if bias is None else bias.dtype,
            )
            if dtypes != plan.parameter_dtypes or input.numel() > _SMALL:
                return None
            y: Tensor = _plain_norm(input, weight, bias, plan)
            return y
        y = empty_like(input)
        plan.forward_kernel(get_num_threads(), input, None, None, weight, bias, None, y, None, None)
    except _MISSES:
        return None
    return y


class PlainNorm(torch.autograd.Function):
    """`FusedNorm` for small inputs, where a step is mostly Python.

    It keeps no statistics: the kernel works them out again sooner than torch allocates a tensor.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Any, plan: CpuPlan) -> Tensor:
        y = empty_like(input)
        plan.forward_kernel(get_num_threads(), input, None, None, weight, bias, None, y, None, None)
        ctx.save_for_backward(input, weight)
        ctx.plan = plan
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        plan, (needs_input, needs_weight, needs_bias, _) = ctx.plan, ctx.needs_input_grad
        if is_grad_enabled() or observed() or not readable(dy):
            needs = (needs_input, False, False, needs_weight, needs_bias)
            grads = reference.backward(plan.spec, dy, None, input, weight, None, needs)
            return grads[0], grads[3], grads[4], None
        input = input.contiguous()  # a saved-tensor hook may have changed its strides
        dinput = empty_like(input) if needs_input else None
        dweight = empty_like(plan.weight_like) if needs_weight else None
        dbias = empty_like(plan.bias_like) if needs_bias else None
        plan.backward_kernel(
            get_num_threads(), dy.contiguous(), None, input, None, weight, None, None,
            dinput, None, None, dweight, dbias,
        )  # fmt: skip
        return dinput, dweight, dbias, None


_plain_norm = direct_apply(PlainNorm)


def remember(request: tuple[Any, ...], plan: Plan) -> None:
    """Open the route to this validated call, if it is of the kind."""
    spec = plan.spec
    if not isinstance(plan, CpuPlan) or spec.residual_dtype is not None:
        return
    with torch.autocast("cpu"):  # `run` does not ask about autocast, so it must make no difference
        autocast_dtype = torch_out_dtype(spec.center, spec.input_dtype, plan.device)
    if spec.input_dtype == spec.out_dtype == autocast_dtype:
        _plans[spec.input_dtype][request] = plan


def forget() -> None:
    for plans in _plans.values():
        plans.clear()
