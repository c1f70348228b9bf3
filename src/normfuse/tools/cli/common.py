"""What the commands share: output, progress bars, and refusing bad input in one line."""

import sys
from collections.abc import Collection
from typing import NoReturn

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from normfuse import backends
from normfuse.tools import machine


def show(*renderables: object) -> None:
    console = Console(width=None if sys.stdout.isatty() else 140, markup=False, highlight=False)
    for renderable in renderables:
        console.print(renderable)


def progress() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    return Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )


def fail(message: str) -> NoReturn:
    """The message may quote another library's, which can have several lines."""
    typer.echo(
        f"normfuse: {' '.join(filter(None, map(str.strip, message.splitlines())))}", err=True
    )
    raise typer.Exit(1)


def among(option: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    for name in given or ():
        if name not in known:
            fail(f"{option} is {name!r}, expected one of {', '.join(known)}")
    return list(given or ())


def served_device(name: str) -> torch.device:
    """The device of that name, which must exist and have working kernels."""
    devices = {str(device): device for device in machine.devices()}
    device = devices.get("cuda:0" if name == "cuda" else name)
    if device is None:
        fail(f"--device is {name!r}, expected one of {', '.join(devices)}")
    if reason := backends.why_unavailable(backends.NATIVE[device.type], device):
        fail(f"no kernels serve {device}: {reason}")
    return device
