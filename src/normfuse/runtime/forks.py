"""A norm whose input also goes round it, as a residual does. Its backward adds both gradients.

    y = forked(notes, kernel, x, x, weight, bias)       y = norm(x)
    h = alias_of(notes, x) + f(y)                       h = x + f(y)

The alias is a second result of the norm, with x's memory. So its gradient reaches the norm's kernel
as `dh`, and x gets one gradient where autograd would add two. Only the addition sees the alias.
"""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from normfuse.ops.norm import plus
from normfuse.ops.plain import ForkedNorm
from normfuse.runtime import bound
from normfuse.runtime.bound import BoundCall, in_memory
from normfuse.runtime.call import MOST_SMALL
from normfuse.runtime.kernels import Kernel
from normfuse.runtime.private.calls import direct_apply, observed, version

Notes = dict[int, tuple[Tensor, Tensor, object]]  # by id: a tensor, its alias and its version


class ForkFunction(torch.autograd.Function):
    """Takes a plain norm's call, the same with `dh`, and the operands. Returns y and the alias."""

    @staticmethod
    def forward(ctx: Any, call: BoundCall, adding: BoundCall, *operands: Any) -> Any:
        results = call.forward(True, None, *operands)
        ctx.calls = call, adding
        ctx.save_for_backward(*call.pick_saved((*operands, None, *results)))
        ctx.set_materialize_grads(False)
        return results[0], operands[0].detach()  # autograd would make a view of the input itself

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dh: Tensor | None) -> Any:
        if dy is None:  # an earlier backward may have freed what was saved
            return None, None, dh, None, None
        (call, adding), saved, needs = ctx.calls, ctx.saved_tensors, ctx.needs_input_grad[2:]
        is_seen = is_dynamo_compiling() or is_grad_enabled() or observed()
        if not is_seen and in_memory(dy) and in_memory(dh):
            return None, None, *adding.backward_for(needs, (dy, dh))(dy, dh, *saved)
        dinput, *others = call.backward((dy,), saved, needs)
        return None, None, plus(dinput, dh), *others


_apply = direct_apply(ForkFunction)


def forked(notes: Notes, kernel: Kernel, x: Tensor, *operands: Any) -> Any:
    """A `PlainNorm` that is not routed. Its input is x, or a copy that is safe to save."""
    if (call := kernel.call or kernel.bind(*operands)) is None:
        return kernel.run(*operands, None, None)
    y, alias = _apply(*_calls(call, x.numel() <= MOST_SMALL), *operands)
    notes[id(x)] = x, alias, version(x)
    return y


def alias_of(notes: Notes, x: Any) -> Any:
    """x itself if no norm has had it, or if it has changed since."""
    if (note := notes.get(id(x))) is None:
        return x
    _, alias, before = note
    is_same = version(x) == before and x.requires_grad and x.data_ptr() == alias.data_ptr()
    return alias if is_same else x


@functools.lru_cache(maxsize=1024)
def _calls(call: BoundCall, is_small: bool) -> tuple[Any, BoundCall]:
    """The first saves what `call.run` would."""
    chosen = (is_small and call.small()) or call
    adding = ForkedNorm(**vars(chosen.operation))
    return chosen, bound.bind(adding, call.backend, call.strict, call.device)
