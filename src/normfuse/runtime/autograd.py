"""The one autograd Function. Every operation's kernels run inside it, whoever is watching."""

from typing import Any

import torch
from torch import Tensor

from normfuse.runtime.private.calls import direct_apply


class KernelFunction(torch.autograd.Function):
    """Takes a `Call`, a seed and the operands. Returns the outputs, then any tracked extras."""

    @staticmethod
    def forward(ctx: Any, call: Any, seed: Tensor | None, *operands: Tensor | None) -> Any:
        results = call.forward(True, seed, *operands)
        ctx.call = call
        ctx.save_for_backward(*call.pick_saved((*operands, seed, *results)))
        if call.differentiable > 1:
            ctx.set_materialize_grads(False)
        return results[: call.differentiable]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return None, None, *ctx.call.backward(incoming, ctx.saved_tensors, ctx.needs_input_grad[2:])


apply = direct_apply(KernelFunction)
