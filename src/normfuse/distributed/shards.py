"""One call on this rank's part of the operands."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse import dispatch
from normfuse.distributed import groups, width
from normfuse.distributed.groups import Group
from normfuse.ops import dropout
from normfuse.ops.declaration import Operands, Request, resolve


class Layout(NamedTuple):
    """The groups whose ranks hold different rows, different columns, and the same elements."""

    rows: Sequence[Group] = ()
    columns: Sequence[Group] = ()  # one at most
    copies: Sequence[Group] = ()


def run(layout: Layout, request: Request, operands: Operands, out: Tensor | None) -> Any:
    rows, columns, copies = ([g for g in part if groups.size(g) > 1] for part in layout)
    parameters = operands[2:]
    trained = [p for p in parameters if isinstance(p, Tensor) and p.requires_grad]
    if rows and trained and torch.is_grad_enabled():
        resolve(request, *operands, out)  # so that an error names the parameters as they were given
        shared = iter(_Shared.apply(rows, *trained))
        input_bias, weight, bias = (
            next(shared) if p is not None and p.requires_grad else p for p in parameters
        )
        operands = (operands[0], operands[1], input_bias, weight, bias)
    shard = dispatch.Shard(
        functools.partial(_seed, [*rows, *columns], copies),
        functools.partial(width.norm, group=columns[0]) if columns else None,
    )
    return dispatch.validated(request, operands, out, shard=shard)


def _seed(different: list[Group], alike: list[Group], device: torch.device) -> Tensor:
    """One for each shard, whether or not the ranks' generators were seeded alike."""
    seed, index = dropout.draw_seed(device), 0
    for group in alike:
        dist.broadcast(seed, group=group, group_src=0)
    for group in different:
        index = index * groups.size(group) + groups.rank(group)
    return seed ^ (index * dropout.MULTIPLIERS[0] % 2**31)


class _Shared(torch.autograd.Function):
    """Parameters that ranks apply to different rows. One collective sums all their gradients.

    They are widened, so that a half type's gradient is rounded once, after the sum.
    """

    @staticmethod
    def forward(ctx: Any, among: list[Group], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.groups = among
        return tuple(p.to(torch.promote_types(p.dtype, torch.float32)).detach() for p in parameters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        total = torch.stack(grads)
        for group in ctx.groups:
            dist.all_reduce(total.detach(), group=group)
        return None, *total.unbind()
