"""The route from a public function to a kernel, a registered operator or the reference."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from normfuse import backends, destination, from_output, operators, reference, shortcut
from normfuse.autograd import fused_norm
from normfuse.backends import forced
from normfuse.backends.plan import MISFITS, Plan
from normfuse.ops import dropout
from normfuse.ops.declaration import KERNEL_DTYPES, OPERAND_NAMES, Operands, Request, Spec, resolve
from normfuse.runtime.private.calls import (
    any_autocast,
    constant_under_compile,
    has_storage,
    observed,
    recorded,
    transformed,
)

# Validating a call takes longer than normalising a row. So a call that went straight to a kernel
# is remembered by its options and types. Shapes, devices and storage are left to the plan, which
# checks them before it writes; the CPU's does so in C++, for free.
_seen: dict[object, Plan] = {}
_MOST_SEEN = 4096
BROADCAST_DROPOUT = "input is broadcast after its dropout"


class Shard(NamedTuple):
    """What differs for a call on one rank's part of larger tensors."""

    draw_seed: Callable[[torch.device], Tensor]
    # Where rows are split, this runs the call. It takes the back end, spec, operands and seed.
    norm: Callable[[str, Spec, Operands, Tensor | None], tuple[Tensor, Tensor | None]] | None


def norm(
    request: tuple[Any, ...],
    input: Tensor,
    residual: Tensor | None,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
) -> Any:
    """Run one call. `request` holds the fields of a `Request`, which is slower to build."""
    key = None
    if out is None and not is_dynamo_compiling() and type(input) is Tensor and not observed():
        try:
            # Spelled out, because each helper call would add a few percent to a small norm.
            # fmt: off
            key = (
                request, forced.name,
                any_autocast() and torch.is_autocast_enabled(input.device.type),
                input.dtype, input.device, input.is_neg(),
                weight is None or (type(weight), weight.dtype, weight.is_neg()),
                bias is None or (type(bias), bias.dtype, bias.is_neg()),
                residual is None or (
                    type(residual), residual.dtype, residual.is_neg(),
                    (shape := input.shape) == residual.shape, shape[-1],
                    input_bias is None or (type(input_bias), input_bias.dtype, input_bias.is_neg()),
                ),
            )
            # fmt: on
            plan = _seen.get(key)
        except (AttributeError, *MISFITS):
            plan = key = None  # not a tensor, no last dimension, nested, or unhashable
        if plan is not None:
            seed = dropout.draw_seed(plan.device) if plan.drops else None
            try:
                if is_grad_enabled() and (
                    input.requires_grad
                    or (weight is not None and weight.requires_grad)
                    or (bias is not None and bias.requires_grad)
                    or (residual is not None and residual.requires_grad)
                    or (input_bias is not None and input_bias.requires_grad)
                ):
                    result = fused_norm(input, residual, input_bias, weight, bias, seed, plan)
                    return result[0] if plan.keeps_n else result
                y, h, _ = plan.forward(input, residual, input_bias, weight, bias, seed, None, False)
                return y if h is None else (y, h)
            except MISFITS:
                pass  # an operand does not fit the plan: the whole route will say how, or serve it
    return validated(request, (input, residual, input_bias, weight, bias), out, key)


def forget() -> None:
    """Drop every remembered call."""
    _seen.clear()
    shortcut.forget()


def validated(
    fields: tuple[Any, ...],
    operands: Operands,
    out: Tensor | None,
    key: object = None,
    shard: Shard | None = None,
) -> Any:
    """The whole route: validate, bring the call to one normalised dimension, run, and fill out."""
    request = Request(*fields)
    for operand in (*operands, out):
        if isinstance(operand, torch.fx.Proxy):
            return _record(request, operands, out)
    if _is_ragged(operands[0]):
        return _each_sample(request, operands, out)
    tensors = [tensor for tensor in (*operands, out) if tensor is not None]
    if not (is_dynamo_compiling() or recorded()) and _has_dtensor(tensors):
        handler = importlib.import_module("normfuse.distributed.dtensor")
        if (result := handler.run(request, operands, out)) is not NotImplemented:
            return result
    spec, dims = resolve(request, *operands, out)
    train = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    watcher = watcher_of(tensors)
    eager = watcher is None and not is_dynamo_compiling()
    shape, device = operands[0].shape, operands[0].device
    across = shard and shard.norm
    if across and is_dynamo_compiling():
        watcher = "its ranks' collectives are being compiled"
    # A rank with no columns has to take the route that the others take.
    obstacle = uncovered(spec._replace(width=1) if across else spec, operands)
    backend = backends.choose(device, watcher or obstacle)

    given = operands
    if out is not None:
        if eager and device.type != "meta":
            destination.check(request.name, out, operands)
        if train:  # backward needs the input, and `out` may be the input
            operands = (operands[0].clone(), *operands[1:])
    if dims > 1:
        operands = _map(operands, lambda tensor: tensor.flatten(-dims))
    seed = None
    if spec.dropout_p > 0 and shard:
        seed = shard.draw_seed(device)
    elif spec.dropout_p > 0 and watcher is None and (eager or backend != "reference"):
        seed = dropout.draw_seed(device)

    if across:
        operands = operands if backend == "reference" else _prepared(operands)
        y, h = across(backend, spec, operands, seed)
    elif backend == "reference":
        y, h = reference.forward(spec, *operands, seed)
    elif not eager:
        operator = operators.forward if train else operators.infer
        results = operator(*broadcast(operands), seed, backend, *spec)
        y, h = results[0], results[1] if spec.return_sum else None
    else:
        plan = backends.plan(backend, spec, device)
        operands = _prepared(operands)
        if key is not None and _repeatable(request, given, operands):
            if len(_seen) >= _MOST_SEEN:
                forget()
            _seen[key] = plan
            shortcut.remember(fields, plan)
        if train and request.save_output and out is None:
            y, h = from_output.norm(backend, plan, operands, seed)
        elif train:
            results = fused_norm(*operands, seed, plan)
            y, h = (results, None) if operands[1] is None else results
        else:
            target = None if out is None else destination.writable(out, dims)
            y, h, _ = plan.forward(*operands, seed, target, False)
            if out is not None and target is not None:
                torch.autograd.graph.increment_version(out)
                return (out, h) if spec.return_sum else out

    if dims > 1:
        y = y.view(shape)
    if out is not None:
        y = out.copy_(y)
    return (y, h) if spec.return_sum else y


def watcher_of(tensors: list[Tensor]) -> str | None:
    """Who must see this call as standard torch operations, if anyone."""
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return "an operand is a tensor subclass"
    if is_dynamo_compiling():
        watched: bool | int = _exporting() or transformed()
    else:
        watched = observed() or not all(map(has_storage, tensors))
    return "it runs under a tracer, a mode or a function transform" if watched else None


@constant_under_compile
def _exporting() -> bool:
    """Asked outside the trace, because inside one torch 2.11 says True under torch.compile too."""
    return torch.compiler.is_exporting()


def uncovered(spec: Spec, operands: Operands) -> str | None:
    """What the kernels do not cover in this call, if anything."""
    input, residual = operands[:2]
    for dtype in spec.dtypes:
        if dtype not in KERNEL_DTYPES:
            return "the kernels cover float32, bfloat16 and float16 only"
    if spec.width == 0:
        return "its rows have no elements"
    if residual is not None and spec.dropout_p > 0:
        if input.shape != torch.broadcast_shapes(input.shape, residual.shape):
            return BROADCAST_DROPOUT
    return None


def _repeatable(request: Request, given: Operands, prepared: Operands) -> bool:
    """Whether the next call with the same key may skip validation and preparation."""
    changeable = any(isinstance(field, Tensor) for field in request)
    return not (changeable or request.save_output) and all(
        a is b for a, b in zip(given, prepared, strict=True)
    )


def broadcast(operands: Operands) -> Operands:
    input, residual = operands[:2]
    if residual is None or residual.shape == input.shape:
        return operands
    input, residual = torch.broadcast_tensors(input, residual)
    return (input, residual, *operands[2:])


def _prepared(operands: Operands) -> Operands:
    return _map(broadcast(operands), Tensor.resolve_neg)


def _map(operands: Operands, function: Callable[[Tensor], Tensor]) -> Operands:
    input, *others = operands
    residual, input_bias, weight, bias = [None if t is None else function(t) for t in others]
    return function(input), residual, input_bias, weight, bias


def record(name: str, given: dict[str, Any]) -> Any:
    """Symbolic tracing knows no dtypes or shapes, so it records the public function."""
    function = getattr(sys.modules["normfuse"], name)
    arguments = {key: given[key] for key in inspect.signature(function).parameters}
    proxy = next(value for value in arguments.values() if isinstance(value, torch.fx.Proxy))
    return proxy.tracer.create_proxy("call_function", function, (), arguments)


def _record(request: Request, operands: Operands, out: Tensor | None) -> Any:
    given = {**request._asdict(), **dict(zip(OPERAND_NAMES, operands, strict=True)), "out": out}
    result = record(request.name, given)
    return (result[0], result[1]) if request.return_sum else result


def _has_dtensor(tensors: list[Tensor]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and then there are none
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in tensors)


def _is_ragged(input: object) -> bool:
    """Strided nested tensors, which nn.TransformerEncoder makes, have no shape to validate."""
    return isinstance(input, Tensor) and input.is_nested and input.layout == torch.strided


def _each_sample(request: Request, operands: Operands, out: Tensor | None) -> Tensor:
    input, residual, *parameters = operands
    assert input is not None
    if residual is not None or out is not None:
        raise TypeError(
            f"{request.name}: input is a strided nested tensor, "
            "expected a dense or jagged one when residual or out is given"
        )
    input_bias, weight, bias = parameters
    samples = [norm(request, row, None, input_bias, weight, bias, None) for row in input.unbind()]
    return torch.nested.as_nested_tensor(samples)
