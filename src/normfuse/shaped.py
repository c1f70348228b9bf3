"""The route of a call with a gate or another layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normfuse import backends, dispatch, reference
from normfuse.autograd import readable
from normfuse.backends.plan import MISFITS, Plan, stats_planes
from normfuse.layout import as_rows
from normfuse.ops.declaration import Request, Spec
from normfuse.runtime.private.calls import any_autocast, direct_apply, observed

_MOST_ROUTES = 4096
_MOST_SAMPLES_ON_GPU = 65535  # the limit of a grid's second axis


class Route(NamedTuple):
    """What validation finds: the Spec, and the shapes that the operands need for its layout."""

    spec: Spec
    input: Any = None  # and the gate's
    parameters: Any = None
    spread: Any = None  # what all but the input are broadcast to first
    plan: Plan | None = None  # if the call is remembered


_routes: dict[object, Route] = {}


def route(validate: Callable[..., Route], request: Request, operands: Any, *options: Any) -> Route:
    """`validate(request, operands, *options)`, which is remembered for eager calls on a kernel."""
    if is_dynamo_compiling() or observed() or any_autocast() or type(operands[0]) is not Tensor:
        return validate(request, operands, *options)
    try:
        forms = [t is None or (type(t), t.shape, t.dtype, t.device, t.layout) for t in operands]
        key = (request, backends.forced.name, options, *map(type, options), *forms)
        found = _routes.get(key)
    except (AttributeError, *MISFITS):  # not a tensor, nested, or unhashable
        return validate(request, operands, *options)
    if found is None:
        found = validate(request, operands, *options)
        if len(_routes) >= _MOST_ROUTES:
            forget()
        if not isinstance(request.eps, Tensor):  # whose value could change
            _routes[key] = found = found._replace(plan=_plan(found, operands))
    return found


def forget() -> None:
    _routes.clear()


def norm(route: Route, *operands: Any) -> Tensor:
    """The operands are input, gate, weight and bias, as the caller gave them."""
    plan, operands = route.plan or _plan(route, operands), _spread(route, operands)
    if plan is None:
        return _by_reference(route, operands)
    operands = tuple(t.resolve_neg() if t is not None and t.is_neg() else t for t in operands)
    y: Tensor
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        y = _apply(*operands, route, plan)
    else:
        y = _forward(route, plan, operands, None)
    return y


def _plan(route: Route, operands: Any) -> Plan | None:
    """None for the reference."""
    spec, device = route.spec, operands[0].device
    obstacle = dispatch.watcher_of([each for each in operands if each is not None])
    if is_dynamo_compiling():
        obstacle = "torch.compile is given these norms as torch operations, which it fuses itself"
    elif device.type == "cuda" and spec.layout != "rows":
        if route.input[spec.layout == "groups"] > _MOST_SAMPLES_ON_GPU:
            obstacle = f"it has more than {_MOST_SAMPLES_ON_GPU} samples or groups"
    backend = backends.choose(device, obstacle or dispatch.uncovered(spec, operands))
    return None if backend == "reference" else backends.plan(backend, spec, device)


def _spread(route: Route, operands: Any) -> Any:
    if (shape := route.spread) is None:
        return operands
    return operands[0], *(
        t if t is None or t.shape == shape else t.expand(shape) for t in operands[1:]
    )


def _by_reference(route: Route, operands: Any) -> Tensor:
    input, gate, weight, bias = _reshaped(route, operands)
    y, _ = reference.forward(route.spec, input, gate, None, weight, bias, None)
    return y.view(operands[0].shape)


def _reshaped(route: Route, operands: Any) -> Any:
    if route.input is None:
        return operands
    shapes = (route.input, route.input, route.parameters, route.parameters)
    pairs = zip(operands, shapes, strict=True)
    return [t if t is None or shape is None else t.reshape(shape) for t, shape in pairs]


def _readable(spec: Spec, tensor: Any) -> Any:
    """The tensor, or a copy with strides that the kernels take."""
    if tensor is None or spec.layout == "rows":
        return None if tensor is None else as_rows(tensor)
    return tensor if tensor.stride(-1) == 1 and spec.layout != "channels" else tensor.contiguous()


def _forward(route: Route, plan: Plan, operands: Any, stats: Tensor | None) -> Tensor:
    spec = route.spec
    y: Tensor = operands[0].new_empty(operands[0].shape, dtype=spec.out_dtype)
    input, gate, weight, bias = _reshaped(route, operands)
    if gate is not None and bias is not None:
        bias = bias.contiguous()
    input, gate = _readable(spec, input), _readable(spec, gate)
    target = y if route.input is None else y.view(route.input)
    plan.launch_forward(input, gate, None, weight, bias, None, target, None, stats)
    return y


class Shaped(torch.autograd.Function):
    """It keeps its operands, but for the bias, and a few floats a row."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, gate, weight, bias, ctx.route, ctx.plan = arguments
        spec = ctx.route.spec
        stats = ctx.plan.floats.new_empty(stats_planes(spec) * input.numel() // spec.width)
        ctx.save_for_backward(input, gate, weight, stats)
        ctx.bias_shape = None if bias is None else bias.shape
        return _forward(ctx.route, ctx.plan, arguments[:4], stats)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        *kept, stats = ctx.saved_tensors
        route, spec, needs = ctx.route, ctx.route.spec, ctx.needs_input_grad[:4]
        if torch.is_grad_enabled() or observed() or not readable(dy):
            return *_differentiable(route, dy, kept, ctx.bias_shape, needs), None, None

        grads = [
            t.new_empty(t.shape) if need else None for t, need in zip(kept, needs, strict=False)
        ]
        summed = needs[3] and spec.gate == "none"  # with a gate, the bias has dy's shape
        grads.append(dy.new_empty(ctx.bias_shape, dtype=spec.bias_dtype) if summed else None)
        input, gate, weight, _ = _reshaped(route, (*kept, None))
        dinput, dgate, dweight, dbias = _reshaped(route, grads)
        incoming = as_rows(dy) if spec.layout == "rows" else dy.contiguous().view(route.input)
        ctx.plan.launch_backward(
            incoming, _readable(spec, gate), _readable(spec, input), stats.contiguous(), weight,
            None, None, dinput, dgate, None, dweight, dbias,
        )  # fmt: skip
        return *grads[:3], dy if needs[3] and not summed else grads[3], None, None


def _differentiable(
    route: Route, dy: Tensor, kept: list[Any], bias_shape: Any, needs: Any
) -> list[Tensor | None]:
    """Autograd's own gradients of the reference. No gradient depends on the bias's values."""
    create_graph, spec, bias = torch.is_grad_enabled(), route.spec, None
    with torch.enable_grad():
        if bias_shape is not None:
            bias = (
                kept[0].new_zeros((), dtype=spec.bias_dtype, requires_grad=True).expand(bias_shape)
            )
        # Aliases, so that a tensor that is two operands has a gradient for each.
        operands: Any = [t if t is None else t.view_as(t) for t in (*kept, bias)]
        y = _by_reference(route, operands)
    wanted = [each for each, need in zip(operands, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(grads) if need else None for need in needs]


_apply = direct_apply(Shaped)
