"""`dropout(f(input + bias))` as one kernel, and the matrix product that follows it.

Stock torch keeps up to three tensors of the input's size here: the input, the mask and the result,
which the product needs. These keep the input alone, and work the other two out again in backward.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from normfuse import backends, reference
from normfuse.autograd import readable
from normfuse.backends.plan import ActivationKernel
from normfuse.ops import dropout
from normfuse.ops.declaration import ActivationSpec
from normfuse.runtime.private.calls import direct_apply, observed, version


class _Source(NamedTuple):
    """What an activation was made from."""

    input: Tensor
    bias: Tensor | None
    seed: Tensor | None
    spec: ActivationSpec
    kernel: ActivationKernel


# By each live result of `activate` that has a gradient. An attribute would end up in its pickles.
_sources = WeakIdKeyDictionary()


def activate(input: Tensor, bias: Tensor | None, function: str, dropout_p: float) -> Tensor:
    """`input` is an eager, plain tensor of a kernel's dtype."""
    if bias is not None and (bias.shape != input.shape[-1:] or bias.device != input.device):
        raise ValueError(
            f"normfuse: bias has shape {tuple(bias.shape)} on {bias.device}, "
            f"expected {tuple(input.shape[-1:])} on {input.device}"
        )
    spec = ActivationSpec(function, input.shape[-1], dropout_p, input.dtype)
    watched = "it runs under a tracer, a mode or a function transform" if observed() else None
    backend = backends.choose(input.device, watched)
    seed = dropout.draw_seed(input.device) if dropout_p and not watched else None
    if backend == "reference" or spec.width == 0:
        return reference.activate(spec, input, bias, seed)
    input, kernel = input.contiguous(), backends.activation(backend, spec, input.device)
    if not torch.is_grad_enabled() or not (input.requires_grad or _trains(bias)):
        return _run(input, bias, seed, spec, kernel)
    # The product may belong to another module, by whose backward FSDP has freed this one's bias.
    source = _Source(input, None if bias is None else bias.clone(), seed, spec, kernel)
    result: Tensor = _activate(*source)
    _sources[result] = source
    return result


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, or with a batch of weights `input @ weight.mT`.

    If `input` came from `activate`, backward keeps what that was made from in its place.
    """
    if input.requires_grad and _trains(weight) and torch.is_grad_enabled() and not observed():
        source, device = _sources.get(input), input.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else weight.dtype
        if source is not None and version(input) == 0 and input.dtype == dtype:
            if autocast:
                weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
            result: Tensor = _linear(input, weight, bias, *source)
            return result
    return _product(input, weight, bias)


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *source: Any) -> Tensor:
        input, bias, seed, ctx.spec, ctx.kernel = source
        ctx.save_for_backward(None if ctx.spec.function == "identity" else input, bias, seed)
        return _run(*source)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        input, bias, seed = ctx.saved_tensors
        if torch.is_grad_enabled() or observed() or not readable(dy):
            dinput = reference.activate_backward(ctx.spec, dy, input, bias, seed)
            dbias = dinput.sum_to_size(bias.shape) if ctx.needs_input_grad[1] else None
        else:
            dy = dy.contiguous()
            dinput = torch.empty_like(dy)
            dbias = bias.new_empty(bias.shape) if ctx.needs_input_grad[1] else None
            ctx.kernel(dy if input is None else input.contiguous(), bias, seed, dy, dinput, dbias)
        return dinput, dbias, None, None, None


class LinearOfActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, *source: Any) -> Tensor:
        *tensors, ctx.spec, ctx.kernel = source
        ctx.save_for_backward(weight, *tensors)
        # Autograd forbids changing a Function's result in place if it is a view, as F.linear's is.
        return _product(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        weight, source, bias, seed = ctx.saved_tensors
        if torch.is_grad_enabled() or observed():
            input = reference.activate(ctx.spec, source, bias, seed)
        else:
            input = _run(source.contiguous(), bias, seed, ctx.spec, ctx.kernel)
        shape = input.shape
        if weight.ndim == 2:
            input, dy = input.reshape(-1, shape[-1]), dy.reshape(-1, dy.shape[-1])
        dweight = dy.mT @ input
        del input  # so that its memory serves dinput
        dbias = dy.sum(0) if ctx.needs_input_grad[2] else None
        return (dy @ weight).view(shape), dweight, dbias, *[None] * len(_Source._fields)


_activate, _linear = direct_apply(Activate), direct_apply(LinearOfActivation)


def _run(
    input: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    spec: ActivationSpec,
    kernel: ActivationKernel,
) -> Tensor:
    output = torch.empty_like(input)
    kernel(input, bias, seed, None, output, None)
    return output


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input, weight, bias) if weight.ndim <= 2 else input @ weight.mT


def _trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
