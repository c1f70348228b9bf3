"""One call on this rank's part of the operands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normfuse.distributed import groups
from normfuse.distributed.groups import Group
from normfuse.ops import dropout
from normfuse.ops.declaration import Operands, Operation
from normfuse.ops.width_sharded import SHARDED
from normfuse.runtime import route


class Layout(NamedTuple):
    """The groups whose ranks hold different rows, different columns, and the same elements."""

    rows: Sequence[Group] = ()
    columns: Sequence[Group] = ()  # one at most
    copies: Sequence[Group] = ()


def run(
    layout: Layout,
    function: route.Function,
    kind: type[Operation],
    options: Any,
    operands: Operands,
    out: Tensor | None,
) -> Any:
    """`options` are a `kind.Options`."""
    rows, columns, copies = ([g for g in part if groups.size(g) > 1] for part in layout)
    trained = [
        index
        for index, (operand, tensor) in enumerate(zip(kind.OPERANDS, operands, strict=True))
        if operand.per == "column" and isinstance(tensor, Tensor) and tensor.requires_grad
    ]
    sums, seed = rows and trained and torch.is_grad_enabled(), None
    if sums or getattr(options, "dropout_p", 0) != 0:
        # First, so that an error names the parameters as they were given, and draws nothing.
        if route.validate(function, kind, options, operands, out).dropout_p > 0:
            seed = _seed([*rows, *columns], copies, operands[0].device)
    if sums:
        shared = iter(_Shared.apply(rows, *(operands[index] for index in trained)))
        operands = tuple(next(shared) if i in trained else t for i, t in enumerate(operands))
    if columns:
        kind, options = SHARDED[kind], (*options, columns[0])
    return route.run(function, kind, options, operands, out, seed)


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
