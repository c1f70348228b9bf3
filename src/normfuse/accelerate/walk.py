"""The walk over a model's modules, and the report of what it did."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from torch import nn

from normfuse.accelerate import swap
from normfuse.accelerate.norms import examine

if TYPE_CHECKING:
    from rich.table import Table

Model = TypeVar("Model", bound=nn.Module)


class Entry(NamedTuple):
    name: str
    kind: str
    applied: bool
    reason: str  # why not, or ""


class Report(tuple[Entry, ...]):
    """One entry for each norm. It prints as a table, with the layers of a stack in one row."""

    def __rich__(self) -> "Table":
        from normfuse.tables import table

        groups = Counter(
            entry._replace(name=re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name)) for entry in self
        )
        rows = [
            (name or "(the model)", count, kind, "yes" if applied else f"no: {reason}")
            for (name, kind, applied, reason), count in groups.items()
        ]
        title = f"{sum(entry.applied for entry in self)} of {len(self)} norms fused"
        return table(title, ("module", "count", "kind", "fused"), rows)

    def __repr__(self) -> str:
        from rich.console import Console

        console = Console(width=120, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().splitlines()).rstrip()


def accelerate(model: Model, *, norms: bool = True) -> Model:
    """Run the model's `nn.LayerNorm`s and `nn.RMSNorm`s on the fused kernels. Returns the model.

    It works in place. Parameters, hooks, state-dict keys and class names stay as they are, and a
    second call is harmless.
    """
    for _, module, kind, reason in list(_norms("accelerate", model)):
        if norms and not reason:
            swap.apply(module, kind)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place. Returns the model."""
    for _, module, _, _ in _norms("restore", model):
        swap.undo(module)
    return model


def report(model: nn.Module) -> Report:
    """Which of the model's norms are fused, and why the others are not."""
    return Report(
        Entry(name, kind, True, "")
        if swap.MARK in vars(module)
        else Entry(name, kind, False, reason or "accelerate has not been applied to it")
        for name, module, kind, reason in _norms("report", model)
    )


def _norms(caller: str, model: nn.Module) -> Iterator[tuple[str, nn.Module, str, str]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is {type(model).__name__}, expected a torch.nn.Module")
    for name, module in model.named_modules():
        if found := examine(module):
            yield name, module, *found
