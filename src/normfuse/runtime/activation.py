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
    result: Tensor = Kernel(Activation, (function, dropout_p), routed=True).run(input, bias)
    return result


def gate_halves(packed: Tensor, function: str, gate_first: bool) -> Tensor:
    """`function(gate) * up`, for the two halves of a tensor's last dimension."""
    result: Tensor = Kernel(PackedGlu, (function, gate_first), routed=True).run(packed)
    return result


def activate_linear(
    input: Tensor, bias: Tensor | None, function: str, dropout_p: float, *linear: Tensor | None
) -> Tensor:
    """`F.linear(activate(...), *linear)`. Backward makes the activation's result again."""
    kernel = Kernel(Activation, (function, dropout_p), routed=True)

    def both() -> Tensor:
        seed = dropout.draw_seed(input.device) if dropout_p else None
        result: Tensor = recompute.consume(
            F.linear, recompute.made(kernel, seed, input, bias), *linear
        )
        return result

    if torch.compiler.is_dynamo_compiling() or watcher_of((input, bias))[0] == Watcher.TRACER:
        return F.linear(kernel.run(input, bias), *linear)  # type: ignore[arg-type]
    result: Tensor = recompute.scoped(both)
    return result
