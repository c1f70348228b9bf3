"""An MLP's activation as one kernel, gated or not, and the matrix product that follows it.

Stock torch saves the activation's inputs, its steps, any mask, and its result, which the product
needs. These save the inputs alone, and work the rest out again in backward.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from normfuse.ops import dropout
from normfuse.ops.activation import Activation
from normfuse.ops.declaration import Operands, Operation
from normfuse.ops.glu import Glu, PackedGlu
from normfuse.runtime import route
from normfuse.runtime.private.calls import direct_apply, version
from normfuse.runtime.watchers import Watcher, watcher_of


class _Source(NamedTuple):
    """What an activation was made from."""

    kind: type[Operation]
    options: tuple[Any, ...]
    operands: Operands
    seed: Tensor | None = None


# By each live activation that has a gradient. An attribute would end up in its pickles.
_sources = WeakIdKeyDictionary()


def activate(input: Tensor, bias: Tensor | None, function: str, dropout_p: float) -> Tensor:
    """`dropout(function(input + bias))`."""
    options = (function, dropout_p)
    if not _is_recorded(input, bias):
        return _activated(_Source(Activation, options, (input, bias)))
    seed = dropout.draw_seed(input.device) if dropout_p else None
    # The product may belong to another module, by whose backward FSDP has freed this one's bias.
    bias = None if bias is None else bias.clone()
    return _remembered(_Source(Activation, options, (input, bias), seed))


def gate(gate: Tensor, up: Tensor, function: str) -> Tensor:
    """`function(gate) * up`."""
    source = _Source(Glu, (function, None), (gate, up))
    return _remembered(source) if _is_recorded(gate, up) else _activated(source)


def gate_halves(packed: Tensor, function: str, gate_first: bool) -> Tensor:
    """The same for the two halves of a tensor's last dimension."""
    source = _Source(PackedGlu, (function, gate_first), (packed,))
    return _remembered(source) if _is_recorded(packed) else _activated(source)


def _is_recorded(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(map(_trains, tensors)) and not _traced(*tensors)


def _remembered(source: _Source) -> Tensor:
    result = _activated(source)
    _sources[result] = source, version(result)
    return result


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, or with a batch of weights `input @ weight.mT`.

    If `input` is one of these activations, backward saves what that was made from in its place.
    """
    if input.requires_grad and _trains(weight) and torch.is_grad_enabled() and not _traced(input):
        (source, made), device = _sources.get(input, (None, None)), input.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else weight.dtype
        if source is not None and version(input) == made and input.dtype == dtype:
            if autocast:
                weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
            result: Tensor = _linear(input, weight, bias, source)
            return result
    return _product(input, weight, bias)


class LinearOfActivation(torch.autograd.Function):
    """torch's product, whose backward makes the activation again by the usual route."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, source: _Source) -> Tensor:
        # In a tuple, these are no inputs to autograd: their gradients come through `input`.
        ctx.kind, ctx.options, operands, seed = source
        ctx.save_for_backward(weight, seed, *operands)
        # Autograd forbids changing a Function's result in place if it is a view, as F.linear's is.
        return _product(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        weight, seed, *operands = ctx.saved_tensors
        seed = None if seed is None else seed.contiguous()  # a saved-tensor hook may change strides
        input = _activated(_Source(ctx.kind, ctx.options, tuple(operands), seed))
        shape = input.shape
        if weight.ndim == 2:
            input, dy = input.reshape(-1, shape[-1]), dy.reshape(-1, dy.shape[-1])
        dweight = dy.mT @ input
        del input  # so that its memory serves dinput
        dbias = dy.sum(0) if ctx.needs_input_grad[2] else None
        return (dy @ weight).view(shape), dweight, dbias, None


_linear = direct_apply(LinearOfActivation)


def _activated(source: _Source) -> Tensor:
    y: Tensor = route.run(activate, source.kind, source.options, source.operands, None, source.seed)
    return y


def _traced(*tensors: Tensor | None) -> bool:
    return torch.compiler.is_dynamo_compiling() or watcher_of(tensors)[0] == Watcher.TRACER


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input, weight, bias) if weight.ndim <= 2 else input @ weight.mT


def _trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
