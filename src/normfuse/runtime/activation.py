"""An MLP's activation as one kernel, for callers that have no plan to hold the kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops import dropout
from normfuse.ops.activation import Activation
from normfuse.ops.glu import PackedGlu
from normfuse.runtime import recompute
from normfuse.runtime.kernels import Kernel
from normfuse.runtime.watchers import Watcher, watcher_of


def activate(input: Tensor, bias: Tensor | None, function: str, dropout_p: float) -> Tensor:
    """`dropout(function(input + bias))`."""
    return _run(Kernel(Activation, (function, dropout_p), routed=True), dropout_p, input, bias)


def gate_halves(packed: Tensor, function: str, gate_first: bool) -> Tensor:
    """`function(gate) * up`, for the two halves of a tensor's last dimension."""
    return _run(Kernel(PackedGlu, (function, gate_first), routed=True), 0.0, packed)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. If `input` is one of those results, backward makes it again."""
    if _is_traced(input):
        return F.linear(input, weight, bias)
    result: Tensor = recompute.consume(F.linear, input, weight, bias)
    return result


def _run(kernel: Kernel, dropout_p: float, *operands: Tensor | None) -> Tensor:
    if _is_traced(*operands):
        result: Tensor = kernel.run(*operands)
        return result
    device = next(each.device for each in operands if each is not None)
    return recompute.made(kernel, dropout.draw_seed(device) if dropout_p else None, *operands)


def _is_traced(*tensors: Tensor | None) -> bool:
    return torch.compiler.is_dynamo_compiling() or watcher_of(tensors)[0] == Watcher.TRACER
