"""`dropout(f(input + bias))` as one kernel, and the matrix product that follows it.

Stock torch saves up to three tensors of the input's size here: the input, the mask and the result,
which the product needs. These save the input alone, and work the other two out again in backward.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from normfuse.ops import dropout
from normfuse.ops.activation import Activation
from normfuse.runtime import route
from normfuse.runtime.private.calls import direct_apply, version
from normfuse.runtime.watchers import Watcher, watcher_of


class _Source(NamedTuple):
    """What an activation was made from."""

    input: Tensor
    bias: Tensor | None
    seed: Tensor | None
    options: tuple[str, float]


# By each live result of `activate` that has a gradient. An attribute would end up in its pickles.
_sources = WeakIdKeyDictionary()


def activate(input: Tensor, bias: Tensor | None, function: str, dropout_p: float) -> Tensor:
    options = (function, dropout_p)
    trains = torch.is_grad_enabled() and (input.requires_grad or _trains(bias))
    if not trains or _traced(input, bias):
        return _activated(_Source(input, bias, None, options))
    seed = dropout.draw_seed(input.device) if dropout_p else None
    # The product may belong to another module, by whose backward FSDP has freed this one's bias.
    source = _Source(input, None if bias is None else bias.clone(), seed, options)
    result = _activated(source)
    _sources[result] = source, version(result)
    return result


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, or with a batch of weights `input @ weight.mT`.

    If `input` came from `activate`, backward saves what that was made from in its place.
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
        *tensors, ctx.options = source
        ctx.save_for_backward(weight, *tensors)
        # Autograd forbids changing a Function's result in place if it is a view, as F.linear's is.
        return _product(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        weight, source, bias, seed = ctx.saved_tensors
        seed = None if seed is None else seed.contiguous()  # a saved-tensor hook may change strides
        input = _activated(_Source(source, bias, seed, ctx.options))
        shape = input.shape
        if weight.ndim == 2:
            input, dy = input.reshape(-1, shape[-1]), dy.reshape(-1, dy.shape[-1])
        dweight = dy.mT @ input
        del input  # so that its memory serves dinput
        dbias = dy.sum(0) if ctx.needs_input_grad[2] else None
        return (dy @ weight).view(shape), dweight, dbias, None


_linear = direct_apply(LinearOfActivation)


def _activated(source: _Source) -> Tensor:
    input, bias, seed, options = source
    y: Tensor = route.run(activate, Activation, options, (input, bias), None, seed)
    return y


def _traced(*tensors: Tensor | None) -> bool:
    return torch.compiler.is_dynamo_compiling() or watcher_of(tensors)[0] == Watcher.TRACER


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input, weight, bias) if weight.ndim <= 2 else input @ weight.mT


def _trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
