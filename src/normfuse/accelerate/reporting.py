"""What `accelerate` did to a model, and why it left the rest alone."""

import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from normfuse.accelerate import norms, swap, walk
from normfuse.accelerate.rules import in_place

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
        for kind, fused, reason, idle in findings:
            if kind == in_place.KIND:
                continue
            if fused and kind not in swap.kinds_of(module):
                fused, reason = False, f"accelerate has not run with {walk.KEYWORDS[kind]}=True"
            fused = (fused and not idle) or reason == norms.ALREADY
            entries.append(Entry(name, kind, fused, reason))
    return Report(entries)
