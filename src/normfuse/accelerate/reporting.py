"""What `accelerate` did to a model, and why it left the rest alone."""

import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from normfuse import backends
from normfuse.accelerate import swap, walk
from normfuse.accelerate.plan import devices
from normfuse.accelerate.recognize import norms
from normfuse.accelerate.rules import in_place
from normfuse.ops.declaration import KERNEL_DTYPES

if TYPE_CHECKING:
    from rich.console import Group


class Entry(NamedTuple):
    name: str
    kind: str
    applied: bool
    reason: str  # why not; or for one that is applied, what to know, if anything


class Report(tuple[Entry, ...]):
    """One entry for each module and kind. It prints as a summary, then what was left and why."""

    def __rich__(self) -> "Group":
        from rich.console import Group

        from normfuse.tables import table

        if not self:
            return Group("Nothing to fuse: the model has no norm, MLP or attention that is known.")
        counts = Counter((entry.kind, entry.applied) for entry in self)
        summary = []
        for kind in dict.fromkeys(entry.kind for entry in self):
            notes = dict.fromkeys(e.reason for e in self if e.kind == kind and e.applied)
            summary.append(
                (kind, counts[kind, True], counts[kind, False], "; ".join(filter(None, notes)))
            )
        title = f"{sum(entry.applied for entry in self)} of {len(self)} fused"
        tables = [table(title, ("kind", "fused", "left", "note"), summary)]

        left: dict[tuple[str, str], list[str]] = {}
        for name, kind, applied, reason in self:
            if not applied:
                left.setdefault((kind, reason), []).append(name)
        rows = [(kind, len(names), _listed(names), why) for (kind, why), names in left.items()]
        if rows:
            tables.append(table("Left as it was", ("kind", "count", "modules", "why"), rows))
        return Group(*tables)

    def __repr__(self) -> str:
        from normfuse.tables import as_text

        return as_text(self)


def pattern(name: str) -> str:
    """A module's name, with a star for its number in each stack."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)"


def _listed(names: list[str]) -> str:
    if len(names) == 1 and names[0]:
        return names[0]
    first, *others = dict.fromkeys(map(pattern, names))
    return f"{first} and others" if len(others) > 1 else ", ".join([first, *others])


def report(model: nn.Module) -> Report:
    """Which of the model's norms and blocks are fused, and why the others are not."""
    entries = []
    for name, module, _, findings in walk.sites("report", model, ("attention", "unpad")):
        weights = _nearest_weights(model, name)
        for kind, fused, reason, idle, not_on_gpu in findings:
            if kind == in_place.KIND:
                continue
            if fused and kind not in swap.kinds_of(module):
                fused, reason = False, f"accelerate has not run with {walk.KEYWORDS[kind]}=True"
            fused = (fused and not idle) or reason == norms.ALREADY
            if fused and weights:
                if why := _why_stock(weights, not_on_gpu):
                    fused, reason = False, why
                elif failure := backends.failure_on(weights[0].device):
                    reason = f"the slow reference stands in for a kernel: {failure}"
            entries.append(Entry(name, kind, fused, reason))
    return Report(entries)


def _nearest_weights(model: nn.Module, name: str) -> list[Tensor]:
    """The module's or else an ancestor's, which tell the device and the dtype of its inputs.

    Quantised weights tell no dtype, and those on the meta device are yet to be loaded elsewhere.
    """
    while True:
        own = model.get_submodule(name).parameters()
        found = [p for p in own if p.is_floating_point() or p.is_complex()]
        weights: list[Tensor] = [p for p in found if p.itemsize > 1 and not p.is_meta]
        if weights or not name:
            return weights
        name = name.rpartition(".")[0]


def _why_stock(weights: list[Tensor], not_on_gpu: str) -> str:
    if not any(each.dtype in KERNEL_DTYPES for each in weights):
        return f"normfuse has no kernels for {str(weights[0].dtype).removeprefix('torch.')}"
    return devices.obstacle(weights[0].device) or not_on_gpu * devices.on_gpu(weights[0])
