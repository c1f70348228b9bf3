"""A tensor with its channels last in memory is contiguous rows, once they are last in its shape."""

from dataclasses import replace

from torch import Tensor

from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Plan


def holds(plan: Plan, x: Dense) -> bool:
    """A tensor that is contiguous too counts as that, as it does for torch."""
    return x.ndim > 2 and not plan.is_contiguous(x) and plan.holds("{}({})", _is_dense, x.value)


def as_rows(plan: Plan, x: Dense) -> Dense:
    value = plan.once(plan.expression("{}.movedim(1, -1)", x.value))
    return replace(x, value=value, shape=plan.expression("{}.shape", value))


def restored(plan: Plan, rows: Value) -> Value:
    return plan.expression("{}.movedim(-1, 1)", rows)


def _is_dense(x: Tensor) -> bool:
    reach, shape, strides = 1, x.shape, x.stride()
    for dim in (1, *range(x.ndim - 1, 1, -1), 0):
        if shape[dim] > 1 and strides[dim] != reach:
            return False
        reach *= shape[dim]
    return True
