"""The one look of printed tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Every value is shown as plain text, whatever brackets it holds, and none is cut short."""
    result = Table(
        *(Column(name, overflow="fold") for name in columns),
        title=Text(title, style="bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    for row in rows:
        result.add_row(*(Text(str(value)) for value in row))
    return result


def as_text(renderable: object) -> str:
    console = Console(width=120, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in captured.get().splitlines()).rstrip()
