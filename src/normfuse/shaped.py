"""The route of a call with a gate or another layout, once its operands are shaped as Spec says."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normfuse import backends, dispatch, reference
from normfuse.autograd import readable
from normfuse.backends.plan import Plan, stats_planes
from normfuse.layout import as_rows
from normfuse.spec import Operands, Spec
from normfuse.torch_private import direct_apply, observed

_MOST_SAMPLES_ON_GPU = 65535  # the limit of a grid's second axis


def norm(
    spec: Spec, input: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    operands = (input, gate, None, weight, bias)
    dtypes = [None if each is None else each.dtype for each in operands]
    spec = spec._replace(residual_dtype=dtypes[1], weight_dtype=dtypes[3], bias_dtype=dtypes[4])
    tensors = [each for each in operands if each is not None]
    backend = backends.choose(input.device, _obstacle(spec, operands, tensors))
    if backend == "reference":
        return reference.forward(spec, *operands, None)[0]
    plan = backends.plan(backend, spec, input.device)
    if any(each.is_neg() for each in tensors):
        return norm(spec, input.resolve_neg(), *map(_resolved, (gate, weight, bias)))
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        y: Tensor = _apply(input, gate, weight, bias, plan)
        return y
    return _forward(plan, input, gate, weight, bias, None)


def _obstacle(spec: Spec, operands: Operands, tensors: list[Tensor]) -> str | None:
    if is_dynamo_compiling():
        return "torch.compile is given these norms as torch operations, which it fuses itself"
    input = operands[0]
    if not input.is_cpu and spec.layout != "rows":
        if input.shape[spec.layout == "groups"] > _MOST_SAMPLES_ON_GPU:
            return f"it has more than {_MOST_SAMPLES_ON_GPU} samples or groups"
    return dispatch.watcher_of(tensors) or dispatch.uncovered(spec, operands)


def _resolved(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.resolve_neg()


def _readable(spec: Spec, tensor: Any) -> Any:
    """The tensor, or a copy with strides that the kernels take."""
    if tensor is None or spec.layout == "rows":
        return None if tensor is None else as_rows(tensor)
    return tensor if tensor.stride(-1) == 1 and spec.layout != "channels" else tensor.contiguous()


def _forward(plan: Plan, input: Tensor, gate: Any, weight: Any, bias: Any, stats: Any) -> Tensor:
    spec = plan.spec
    y = input.new_empty(input.shape, dtype=spec.out_dtype)
    if gate is not None and bias is not None:
        bias = bias.contiguous()
    input, gate = _readable(spec, input), _readable(spec, gate)
    plan.launch_forward(input, gate, None, weight, bias, None, y, None, stats)
    return y


class Shaped(torch.autograd.Function):
    """It keeps its operands, but for the bias, and a few floats a row."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, gate: Any, weight: Any, bias: Any, plan: Plan) -> Tensor:
        stats = plan.floats.new_empty(stats_planes(plan.spec) * input.numel() // plan.spec.width)
        ctx.save_for_backward(input, gate, weight, stats)
        ctx.plan, ctx.bias_shape = plan, None if bias is None else bias.shape
        return _forward(plan, input, gate, weight, bias, stats)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        input, gate, weight, stats = ctx.saved_tensors
        spec, needs = ctx.plan.spec, ctx.needs_input_grad[:4]
        if torch.is_grad_enabled() or observed() or not readable(dy):
            return *_differentiable(spec, dy, input, gate, weight, ctx.bias_shape, needs), None

        dy = as_rows(dy) if spec.layout == "rows" else dy.contiguous()
        dinput, dgate, dweight = (
            each.new_empty(each.shape) if need else None
            for each, need in zip((input, gate, weight), needs, strict=False)
        )
        summed = needs[3] and gate is None  # with a gate, the bias has dy's shape
        dbias = dy.new_empty(ctx.bias_shape, dtype=spec.bias_dtype) if summed else None
        kept = (_readable(spec, gate), _readable(spec, input), stats.contiguous(), weight)
        ctx.plan.launch_backward(dy, *kept, None, None, dinput, dgate, None, dweight, dbias)
        return dinput, dgate, dweight, dy if needs[3] and not summed else dbias, None


def _differentiable(
    spec: Spec, dy: Tensor, input: Tensor, gate: Any, weight: Any, bias_shape: Any, needs: Any
) -> list[Tensor | None]:
    """Autograd's own gradients of the reference. No gradient depends on the bias's values."""
    create_graph, bias = torch.is_grad_enabled(), None
    with torch.enable_grad():
        if bias_shape is not None:
            bias = input.new_zeros((), dtype=spec.bias_dtype, requires_grad=True).expand(bias_shape)
        # Aliases, so that a tensor that is two operands has a gradient for each.
        operands: Any = [t if t is None else t.view_as(t) for t in (input, gate, weight, bias)]
        y, _ = reference.forward(
            spec, operands[0], operands[1], None, operands[2], operands[3], None
        )
    wanted = [each for each, need in zip(operands, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(grads) if need else None for need in needs]


_apply = direct_apply(Shaped)
