"""What `accelerate` did to a model, and why it left the rest alone."""

import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from normfuse import backends
from normfuse.accelerate import foreign, marks, walk
from normfuse.accelerate.handlers.norms import ALREADY
from normfuse.accelerate.marks import Finding
from normfuse.accelerate.plan import devices
from normfuse.ops.declaration import KERNEL_DTYPES

if TYPE_CHECKING:
    from rich.console import Group

_COMPILED = "it is compiled, and the compiler is given its original forward"


class Entry(NamedTuple):
    name: str
    kind: str
    applied: bool
    reason: str  # why not; or for one that is applied, what to know, if anything


class Report(tuple[Entry, ...]):
    """One entry for each module and kind. It prints as a summary, then what was left and why."""

    def __rich__(self) -> "Group":
        from rich.console import Group, RenderableType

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
        tables: list[RenderableType] = [table(title, ("kind", "fused", "left", "note"), summary)]
        if {entry.reason for entry in self} - {ALREADY} == {_COMPILED}:
            tables.insert(0, "The model is compiled, so `accelerate` changes nothing in it.")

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
    """Which of the model's norms and blocks are fused, and why the others are not.

    Once the model has run, this tells what each of them did last.
    """
    entries, named = [], dict(walk.checked("report", model).named_modules())
    compiled = {each for m in named.values() if foreign.is_compiled(m) for each in m.modules()}
    # Work that changes results is reported only where it was asked for.
    unasked = {"unpad", "no_logits"}.difference(*map(marks.mark_of, named.values()))
    wanted = {*walk.KEYWORDS, "norm"} - unasked
    for name, module, _, findings, weight in walk.examined("report", model, wanted):
        mark = marks.mark_of(module)
        ran = {each.kind: each for each in marks.summary(mark.findings)}
        for found in findings:
            if found.kind not in wanted:
                continue
            if not found.fusable:
                applied, reason = found.reason == ALREADY, found.reason
            elif module in compiled:
                applied, reason = False, _COMPILED
            elif found.kind not in mark:
                keyword = walk.KEYWORDS[found.kind]
                applied, reason = False, f"accelerate has not run on it with {keyword}=True"
            else:
                found = _as_it_ran(found, ran)
                applied, reason = found.is_fused, found.reason
            if weight is not None and (applied or (found.kind in mark and module not in compiled)):
                if why := _why_stock(weight):
                    applied, reason = False, why
                elif applied and (failure := backends.failure_on(weight.device)):
                    reason = f"the slow reference stands in for a kernel: {failure}"
            entries.append(Entry(name, found.kind, applied, reason))
    return Report(entries)


def _as_it_ran(expected: Finding, ran: dict[str, Finding]) -> Finding:
    if (found := ran.get(expected.kind)) is not None and (found.fusable or expected.is_fused):
        return found._replace(reason=found.reason or expected.reason * expected.is_fused)
    if marks.CALLED in ran and expected.is_fused:
        return Finding(expected.kind, True, "its last call did not suit a kernel", idle=True)
    return expected


def _why_stock(weight: Tensor) -> str:
    if weight.dtype not in KERNEL_DTYPES:
        return f"normfuse has no kernels for {str(weight.dtype).removeprefix('torch.')}"
    return devices.obstacle(weight.device)
