"""Three registered operators for each operation, which is how a watcher sees its kernels.

NAME_forward, NAME_backward    the bound call's launches, with no autograd of their own
NAME                           for torch.compile: the autograd Function around those two
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops import OPERATIONS
from normfuse.ops.declaration import Operation
from normfuse.runtime import autograd, schemas
from normfuse.runtime.bound import bind, in_memory
from normfuse.runtime.call import Call
from normfuse.runtime.strides import as_dense_rows
from normfuse.runtime.watchers import Watcher

_library = torch.library.Library(schemas.NAMESPACE, "DEF")


def differentiable(
    operation: Operation, backend: str, strict: bool, operands: Sequence[Any], seed: Tensor | None
) -> list[Tensor]:
    """The outputs, from arranged operands."""
    settings = schemas.settings(operation, backend, strict)
    outputs: list[Tensor] = schemas.operator(operation, "")(*operands, seed, *settings)
    return outputs


def _whole(kind: type[Operation], *arguments: Any) -> list[Tensor]:
    (*operands, seed), settings = _split(arguments, len(kind.OPERANDS) + 1)
    operation, backend, strict = schemas.from_settings(kind, settings)
    # What compiled code saves is the compiler's choice.
    call = Call(operation.without_save_output(), backend, strict, Watcher.OBSERVER, compiled=True)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        return list(autograd.apply(call, seed, *operands)[: len(operation.outputs)])
    return list(call.forward(False, seed, *operands))


def _forward(kind: type[Operation], *arguments: Any) -> list[Tensor]:
    (*operands, seed, train), settings = _split(arguments, len(kind.OPERANDS) + 2)
    call = bind(*schemas.from_settings(kind, settings), operands[0].device)
    return list(call.forward(train, seed, *operands))


def _forward_shapes(kind: type[Operation], *arguments: Any) -> list[Tensor]:
    (input, *_, train), settings = _split(arguments, len(kind.OPERANDS) + 2)
    operation = schemas.from_settings(kind, settings)[0]
    return _empty(operation, operation.results(train), input)


def _backward(kind: type[Operation], tensors: Any, needs: Any, *settings: Any) -> list[Tensor]:
    call = bind(*schemas.from_settings(kind, settings), tensors[0].device)
    for index in range(len(call.operation.outputs)):  # torch resolves no lazy tensor in a list
        if (gradient := tensors[index]) is not None and not in_memory(gradient):
            plain = torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device)
            tensors[index] = plain.copy_(gradient)
    count = len(call.operation.outputs)
    gradients = call.backward_for(tuple(needs), tensors[:count])(*tensors)
    named = dict(zip(call.operation.names(), gradients, strict=True))
    return [named[name[1:]] for name in call.operation.gradients(needs).computed]


def _backward_shapes(kind: type[Operation], tensors: Any, needs: Any, *settings: Any) -> Any:
    operation = schemas.from_settings(kind, settings)[0]
    return _empty(operation, operation.gradients(needs).computed, tensors[0])


def _empty(operation: Operation, names: Sequence[str], like: Tensor) -> list[Tensor]:
    ordered = operation.layout == "strided"
    return [
        torch.empty_like(as_dense_rows(like), dtype=dtype)
        if ordered and per == "element"
        else like.new_empty(operation.shape_of(per, tuple(like.shape)), dtype=dtype)
        for per, dtype in map(operation.describe, names)
    ]


def _split(arguments: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any]]:
    return arguments[:count], arguments[count:]


def _register(kind: type[Operation]) -> None:
    operands, settings = schemas.operands_schema(kind), schemas.settings_schema(kind)
    _library.define(f"{kind.NAME}({operands}, {settings}) -> Tensor[]")
    _library.impl(kind.NAME, functools.partial(_whole, kind), "CompositeImplicitAutograd")
    for name, given, run, shapes in (
        (f"{kind.NAME}_forward", f"{operands}, bool train", _forward, _forward_shapes),
        (f"{kind.NAME}_backward", "Tensor?[] tensors, bool[] needs", _backward, _backward_shapes),
    ):
        _library.define(f"{name}({given}, {settings}) -> Tensor[]")
        _library.impl(name, functools.partial(run, kind), "CompositeExplicitAutograd")
        _library.impl(name, functools.partial(shapes, kind), "Meta")


for _kind in OPERATIONS:
    _register(_kind)
