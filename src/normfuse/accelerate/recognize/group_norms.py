"""torch's GroupNorm, known by its forward or its function."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan.costs import Work
from normfuse.accelerate.plan.guards import Value
from normfuse.accelerate.plan.planning import Dense, Plan
from normfuse.accelerate.probe import running, stock
from normfuse.accelerate.recognize import children
from normfuse.accelerate.recognize.children import Child
from normfuse.ops.group import GroupNorm

KIND = "group_norm"
FORWARD, FUNCTION = stock.forward(nn.GroupNorm), stock.function("group_norm")
# By device and rank. What torch does on a GPU depends on its release, so it is asked.
_layouts: dict[tuple[torch.device, int], bool] = {}


class Groups(NamedTuple):
    number: int
    eps: float
    weight: Value | None
    bias: Value | None
    keeps_layout: bool  # whether stock would give channels-last input such a result
    mark: Value | None

    def run(self, plan: Plan, x: Dense, activation: str | None) -> Value | None:
        """None where it does not pay."""
        work = Work(3, 0.3, saves=True) if activation else Work(2, 0.15)
        if not plan.pays(KIND, x, work):
            plan.note_on(self.mark, plan.findings[-1])
            return None
        plan.note_on(self.mark, Finding(KIND, True))
        input = plan.saved(x)
        input = input if self.keeps_layout else plan.expression("{}.contiguous()", input)
        kernel = plan.kernel(GroupNorm, (self.number, self.eps, activation), None)
        return plan.run(kernel, input, self.weight, self.bias)


def groups(plan: Plan, child: Child, x: Dense) -> Groups | None:
    """If the kernel gives stock's result for this input. If not, stock runs, or raises."""
    if child.forward is not FORWARD or not plan.holds("{}.group_norm is {}", F, FUNCTION):
        return None
    names = "num_groups", "weight", "bias", "eps"
    given = {name: children.attribute(plan, child, name) for name in names}
    return of(plan, given, x, children.mark(plan, child))


def of(plan: Plan, given: dict[str, Value], x: Dense, mark: Value | None) -> Groups | None:
    """The same from the arguments of torch's function."""
    count, eps = (children.setting(plan, given[name]) for name in ("num_groups", "eps"))
    if type(count) is not int or count < 1 or type(eps) is not float or eps < 0 or x.ndim < 3:
        return None
    if not plan.holds("{0}[1] % {1} == 0 and {0}.numel() > max({0}[0], {1})", x.shape, count):
        return None
    weight, bias = (
        None if plan.holds("{} is None", given[name]) else given[name]
        for name in ("weight", "bias")
    )
    if not all(plan.column(each, x, 1) for each in (weight, bias) if each):
        return None
    keeps: bool | None = x.ndim in (4, 5)  # torch has no other channels-last format
    if keeps and plan.on_gpu(x) and not plan.is_contiguous(x):
        keeps = plan.fixed("{}({}, {})", _keeps_layout, x.device, x.ndim)
    return None if keeps is None else Groups(count, eps, weight, bias, keeps, mark)


def _keeps_layout(device: torch.device, ndim: int) -> bool | None:
    def probe() -> bool:
        x = running.noise(*[2] * ndim).to(device).movedim(-1, 1)
        return not F.group_norm(x, 1).is_contiguous()

    if (device, ndim) not in _layouts and not running.is_capturing():
        if type(found := running.isolated(probe)) is bool:
            _layouts[device, ndim] = found
    return _layouts.get((device, ndim))
