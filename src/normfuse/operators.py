"""The kernels as registered operators, which is how torch.compile calls them.

An operator cannot return None, so an absent result is a tensor with no elements.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import backends
from normfuse.autograd import differentiable_backward
from normfuse.backends.plan import keeps_n, stats_planes
from normfuse.ops.declaration import Spec

_SCHEMA_TYPES = {
    bool: "bool",
    str: "str",
    int: "SymInt",
    float: "float",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}
_SPEC = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Spec.__annotations__.items())


@torch.library.custom_op(
    "normfuse::forward",
    mutates_args=(),
    schema="(Tensor input, Tensor? residual, Tensor? input_bias, Tensor? weight, Tensor? bias, "
    f"Tensor? seed, str backend, {_SPEC}) -> (Tensor, Tensor, Tensor)",
)
def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The forward of a training step: y, kept and stats."""
    y, kept, stats = _run_forward(args, train=True)
    assert stats is not None
    return y, y.new_empty(0) if kept is None else kept, stats


@torch.library.custom_op(
    "normfuse::infer",
    mutates_args=(),
    schema="(Tensor input, Tensor? residual, Tensor? input_bias, Tensor? weight, Tensor? bias, "
    f"Tensor? seed, str backend, {_SPEC}) -> Tensor[]",
)
def infer(*args: Any) -> list[Tensor]:
    """y, and h if it was asked for, with nothing kept for backward."""
    return [tensor for tensor in _run_forward(args, train=False) if tensor is not None]


@torch.library.custom_op(
    "normfuse::backward",
    mutates_args=(),
    schema="(Tensor dy, Tensor? dh, Tensor kept, Tensor stats, Tensor? weight, Tensor? seed, "
    f"bool[] needs, str backend, {_SPEC}) -> Tensor[]",
)
def backward(*args: Any) -> list[Tensor]:
    """The needed gradients, in the operands' order."""
    dy, dh, kept, stats, weight, seed, needs, backend, *fields = args
    plan = backends.plan(backend, Spec(*fields), dy.device)
    grads = plan.backward(dy, dh, kept, stats, weight, seed, needs, share=False)
    return [grad for grad in grads if grad is not None]


def _run_forward(args: Sequence[Any], train: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
    input, residual, input_bias, weight, bias, seed, backend, *fields = args
    plan = backends.plan(backend, Spec(*fields), input.device)
    return plan.forward(input, residual, input_bias, weight, bias, seed, None, train)


@forward.register_fake
def _forward_shapes(input: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    spec = Spec(*args[6:])
    y = input.new_empty(input.shape, dtype=spec.out_dtype)
    plain = spec.residual_dtype is None
    kept = y.new_empty(0) if plain else y.new_empty(y.shape, dtype=spec.sum_dtype)
    rows = input.numel() // input.shape[-1]
    return y, kept, y.new_empty((stats_planes(spec), rows), dtype=torch.float32)


@infer.register_fake
def _infer_shapes(*args: Any) -> list[Tensor]:
    y, kept, _ = _forward_shapes(*args)
    return [y, kept] if Spec(*args[7:]).return_sum else [y]


@backward.register_fake
def _backward_shapes(dy: Tensor, *args: Any) -> list[Tensor]:
    needs, spec = args[5], Spec(*args[7:])
    shapes = [dy.shape] * 2 + [dy.shape[-1:]] * 3
    return [
        dy.new_empty(shape, dtype=dtype)
        for shape, dtype, need in zip(shapes, spec.operand_dtypes, needs, strict=True)
        if need
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, residual, _, weight, _, seed, ctx.backend, *fields = inputs
    _, kept, stats = output
    ctx.spec = Spec(*fields)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*([stats, kept] if residual is None else [stats]))
    ctx.save_for_backward(input if residual is None else kept, stats, weight, seed)


def _differentiate(ctx: Any, dy: Tensor | None, dkept: Tensor | None, _: Tensor | None) -> Any:
    spec, needs, saved = ctx.spec, list(ctx.needs_input_grad[:5]), ctx.saved_tensors
    kept, stats, weight, seed = saved
    if dy is None or torch.is_grad_enabled() or (dkept is not None and keeps_n(spec)):
        grads = differentiable_backward(spec, dy, dkept, kept, stats, weight, seed, needs)
    else:
        needed = iter(backward(dy, dkept, *saved, needs, ctx.backend, *spec))
        grads = [next(needed) if need else None for need in needs]
    return *grads, *[None] * (len(ctx.needs_input_grad) - 5)


forward.register_autograd(_differentiate, setup_context=_save)
