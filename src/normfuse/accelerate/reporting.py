"""What `accelerate` did to a model, and why it left the rest alone."""

import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from normfuse.accelerate import swap, walk

if TYPE_CHECKING:
    from rich.table import Table


class Entry(NamedTuple):
    name: str
    kind: str
    applied: bool
    reason: str  # why not; or for one that is applied, what to know, if anything


class Report(tuple[Entry, ...]):
    """One entry for each module and kind. It prints as a table, a stack's layers in one row."""

    def __rich__(self) -> "Table":
        from normfuse.tables import table

        groups = Counter(
            entry._replace(name=re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name)) for entry in self
        )
        rows = [
            (name or "(the model)", count, kind, "yes" if applied else "no", reason)
            for (name, kind, applied, reason), count in groups.items()
        ]
        title = f"{sum(entry.applied for entry in self)} of {len(self)} fused"
        return table(title, ("module", "count", "kind", "fused", "why"), rows)

    def __repr__(self) -> str:
        from normfuse.tables import as_text

        return as_text(self)


def report(model: nn.Module) -> Report:
    """Which of the model's norms and blocks are fused, and why the others are not."""
    entries = []
    for name, module, _, findings in walk.sites("report", model, ("attention", "unpad")):
        for kind, fusable, reason in findings:
            if fusable and kind not in swap.kinds_of(module):
                fusable, reason = False, "accelerate has not been asked for it"
            entries.append(Entry(name, kind, fusable, reason))
    return Report(entries)
