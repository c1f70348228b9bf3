"""The route from a public function to a kernel."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normfuse.backends import forced, forcing
from normfuse.ops import OPERATIONS, checks, dropout
from normfuse.ops.declaration import Operands, Operation
from normfuse.ops.group import GroupNorm
from normfuse.ops.quantization import Quantized
from normfuse.runtime import bound, operators, selection, unrolling
from normfuse.runtime import out as destination
from normfuse.runtime.call import Call, by_reference, finish, spared
from normfuse.runtime.private import calls
from normfuse.runtime.watchers import PLAIN, Watcher, watcher_of

Function = Callable[..., Any]

# For calls with a tensor subclass. Each takes `run`'s first five, and may give NotImplemented.
SUBCLASS_HANDLERS: list[Function] = []


def run(
    function: Function,
    kind: type[Operation],
    options: tuple[Any, ...],
    operands: Operands,
    out: Tensor | None = None,
    seed: Tensor | None = None,
) -> Any:
    """`ROUTES[kind.NAME]`, for a caller that has the operands in a tuple."""
    return ROUTES[kind.NAME](function, options, *operands, out, seed)


def validate(
    function: Function, kind: type[Operation], options: Any, operands: Operands, out: Tensor | None
) -> Operation:
    given = dict(zip(kind.names(), operands, strict=True))
    return kind.validate(function.__name__, given, kind.Options(*options), out)


def _has_failed(
    function: Function, kind: type[Operation], options: Any, operands: Operands, out: Tensor | None
) -> bool:
    """A bound call has raised. If the arguments are at fault, raise what a first call would have.

    Nested tensors and transforms' wrappers have the type Tensor, and are no failure but a miss.
    """
    if any(t is not None and (t.is_nested or not calls.has_storage(t)) for t in operands):
        return False
    try:
        validate(function, kind, options, operands, out)
        if out is not None:
            destination.check(function.__name__, out, kind.OPERANDS, operands)
    except (RuntimeError, TypeError, ValueError) as error:
        raise error from None
    return True


def _miss(
    function: Function,
    kind: type[Operation],
    options: tuple[Any, ...],
    operands: Operands,
    out: Tensor | None,
    seed: Tensor | None,
    key: object,
) -> Any:
    tensors = [tensor for tensor in (*operands, out) if tensor is not None]
    for tensor in tensors:
        if isinstance(tensor, torch.fx.Proxy):
            return _record(tensor, function, kind, options, operands, out)
    if _is_ragged(operands[0]) and kind is not GroupNorm:  # which needs its batch dimension
        return _each_sample(function, kind, options, operands, out)
    compiling = is_dynamo_compiling()
    if not compiling and not calls.recorded() and not PLAIN.issuperset(map(type, tensors)):
        for handler in SUBCLASS_HANDLERS:
            if (result := handler(function, kind, options, operands, out)) is not NotImplemented:
                return result

    operation = validate(function, kind, options, operands, out)
    device, (watcher, reason) = operands[0].device, watcher_of(tensors)
    obstacle, strict = operation.obstacle(compiling), forced.name is not None
    if watcher == Watcher.MODE and not strict:
        reason = None  # the back end's kernels may yet run the backward, or the recomputation
    backend = selection.choose(device, reason or obstacle)
    real = not compiling and watcher != Watcher.TRACER
    if out is not None and real and not out.is_meta and PLAIN.issuperset(map(type, tensors)):
        destination.check(function.__name__, out, kind.OPERANDS, operands)

    if compiling or backend == "reference":
        if seed is None and operation.dropout_p > 0 and (real or backend != "reference"):
            seed = dropout.draw_seed(device)
        operands = operation.arrange(operands)
        if out is not None and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            operands = spared(operation, operands, None)
        if backend == "reference":
            return finish(operation, by_reference(operation, operands, seed, False), out)
        outputs = operators.differentiable(operation, backend, strict, operands, seed)
        return finish(operation, outputs, out)

    if out is not None and out.is_neg():  # its bytes are not its values
        result = _miss(function, kind, options, spared(operation, operands, None), None, seed, None)
        return finish(operation, result if isinstance(result, tuple) else (result,), out)
    operands = tuple([t if t is None or not t.is_neg() else t.resolve_neg() for t in operands])
    if watcher:
        return Call(operation, backend, strict, watcher, compiled=False).run(*operands, out, seed)
    call = bound.bind(operation, backend, strict, device)
    # A tensor's value could change. And the CPU's key is spared asking about autocast.
    keyed = key is not None and not _holds_a_tensor(options)
    if keyed and not (device.type == "cpu" and checks.autocast_matters()):
        bound.remember(key, call)
    return call.run(*operands, out, seed)


def _record(
    proxy: Any, function: Function, kind: type[Operation], options: Any, operands: Any, out: Any
) -> Any:
    """Symbolic tracing knows no dtypes or shapes, so it records the public function."""
    given = kind.Options(*options)._asdict() | dict(zip(kind.names(), operands, strict=True))
    given["out"], parameters = out, inspect.signature(function).parameters
    if _quantizes(kind, options) and "out_dtype" not in parameters:
        raise TypeError(f"{function.__name__}: fx cannot record its quantised form")
    arguments = {name: given.get(name) for name in parameters}
    result = proxy.tracer.create_proxy("call_function", function, (), arguments)
    count = 1 + bool(given.get("return_sum")) + _quantizes(kind, options)
    return tuple(result[index] for index in range(count)) if count > 1 else result


def _quantizes(kind: type[Operation], options: Any) -> bool:
    return isinstance(getattr(kind.Options(*options), "out_dtype", None), Quantized)


def _is_ragged(input: object) -> bool:
    """Strided nested tensors, which nn.TransformerEncoder makes, have no shape to validate."""
    return isinstance(input, Tensor) and input.is_nested and input.layout == torch.strided


def _each_sample(
    function: Function, kind: type[Operation], options: Any, operands: Operands, out: Any
) -> Tensor:
    others = [operand.name for operand in kind.OPERANDS[1:] if operand.per != "column"]
    if _quantizes(kind, options):
        raise TypeError(f"{function.__name__}: input is a nested tensor, expected a dense one")
    if others or out is not None:
        raise TypeError(
            f"{function.__name__}: {kind.names()[0]} is a strided nested tensor, "
            f"expected a dense or jagged one when {(others or ['residual'])[0]} or out is given"
        )
    samples = [run(function, kind, options, (x, *operands[1:])) for x in operands[0].unbind()]
    return torch.nested.as_nested_tensor(samples)


def _holds_a_tensor(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_a_tensor, value))
    return isinstance(value, Tensor)


# Each takes a public function, its `kind.Options` as a tuple, the operands, `out` and a seed.
ROUTES = {
    kind.NAME: unrolling.route(
        kind,
        cache=bound.cache,
        miss=_miss,
        has_failed=_has_failed,
        forced=forced,
        forcing=forcing,
        any_autocast=calls.any_autocast,
        watching=calls.WATCHING,
    )
    for kind in OPERATIONS
}
