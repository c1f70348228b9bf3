"""`normfuse check`."""

import multiprocessing
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from typing import Annotated

import torch
import typer

from normfuse.backends.cpu import library
from normfuse.tables import table
from normfuse.tools import machine
from normfuse.tools.check.cases import CASES
from normfuse.tools.check.outcome import outcome_of
from normfuse.tools.cli.common import fail, progress, served_device, show


def check(
    device: Annotated[
        list[str] | None, typer.Option(help="cpu, cuda or cuda:N. Repeatable. Default: all.")
    ] = None,
) -> None:
    """Run the accuracy cases against float64 on this machine's devices."""
    failures = []
    for name in device or _every_device():
        target = served_device(name)
        shares = defaultdict(list)
        for case, (share, detail) in zip(CASES, _run_all(target), strict=True):
            shares[case.group].append(share)
            if share > 1:
                failures.append(f"{target}: {case}: {detail}")
        rows = [
            (group, len(found), f"{max(found):.0%}", "ok" if max(found) <= 1 else "FAILED")
            for group, found in shares.items()
        ]
        title = f"{machine.device_name(target)}: {machine.backend_status(target)}"
        show(table(title, ("group", "cases", "worst share of the allowed error", "result"), rows))
    if failures:
        show(*failures)
        fail(f"{len(failures)} cases failed")


def _every_device() -> list[str]:
    names = [str(device) for device in machine.devices()]
    if len(names) > 1 and not library.is_installed():  # a GPU's user needs no CPU kernels
        names.remove("cpu")
        show(f"cpu is not checked: {machine.backend_status(torch.device('cpu'))}")
    return names


def _run_all(device: torch.device) -> list[tuple[float, str]]:
    # On a GPU most of the time goes to compiling, which processes can share out.
    workers = min(os.cpu_count() or 1, 8)
    with (
        progress() as bar,
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        outcomes = (map if device.type == "cpu" else pool.map)(outcome_of, CASES, repeat(device))
        return list(bar.track(outcomes, len(CASES), description=f"checking {device}"))
