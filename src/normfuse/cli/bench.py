"""`normfuse bench`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import torch
import typer

from normfuse import machine
from normfuse.bench import grids, present
from normfuse.bench.peers import PEERS
from normfuse.bench.results import Results
from normfuse.bench.run import run
from normfuse.cli.common import fail, progress, served_device, show

Names = list[str] | None


def bench(
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    quick: Annotated[
        bool, typer.Option("--quick", help="Two shapes, two types, no torch.compile.")
    ] = False,
    op: Annotated[
        Names, typer.Option(help=f"Of {', '.join(grids.OPERATIONS)}. Repeatable.")
    ] = None,
    dtype: Annotated[Names, typer.Option(help=f"Of {', '.join(grids.DTYPES)}. Repeatable.")] = None,
    shape: Annotated[Names, typer.Option(help="ROWSxWIDTH. Repeatable.")] = None,
    peer: Annotated[Names, typer.Option(help=f"Of {', '.join(PEERS)}. Repeatable.")] = None,
    warm_allocator: Annotated[bool, typer.Option(help="Have glibc keep freed memory.")] = True,
    output: Annotated[
        Path | None,
        typer.Option(help="The JSON file; its chart goes beside it. Default: results/DEVICE.json."),
    ] = None,
    load: Annotated[Path | None, typer.Option(help="Show these results, and time nothing.")] = None,
) -> None:
    """Time normfuse beside its peers; print tables, and write JSON results and a chart."""
    if load is not None:
        try:
            show(*present.tables(Results.load(load)))
        except (OSError, ValueError) as error:
            fail(str(error))
        return

    target = served_device(device)
    offered = [name for name, each in PEERS.items() if target.type in each.devices]
    operations, dtypes = (
        _among("--op", op, grids.OPERATIONS),
        _among("--dtype", dtype, grids.DTYPES),
    )
    cells = grids.grid(target, operations, dtypes, [_shape(text) for text in shape or ()], quick)
    peers = _among("--peer", peer, offered) or [n for n in offered if not quick or n != "compile"]
    path = output or Path("results", f"{target.type}.json")
    if path.suffix != ".json" or path.is_dir():
        fail(f"--output is {str(path)!r}, expected a file that ends in .json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        fail(f"cannot write {path}: {error}")

    results = Results(
        {
            "device": machine.device_name(target),
            "back end": machine.backend_status(target),
            "threads": torch.get_num_threads(),
            "allocator": "warm" if warm_allocator else "default",
            **machine.versions(),
        },
        {name: "not selected" for name in offered if name not in peers},
    )
    try:
        with progress() as bar:
            tasks = {name: bar.add_task(name, total=len(cells)) for name in ("compiling", "timing")}

            def advance(phase: str) -> None:
                bar.update(tasks[phase], advance=1, refresh=True)

            run(results, cells, target, peers, warm_allocator, advance)
    finally:
        if results.measurements:  # an interrupted run keeps what it measured
            results.save(path)
    present.chart(results, path.with_suffix(".png"))
    show(*present.tables(results), f"wrote {path} and {path.with_suffix('.png')}")


def _among(option: str, given: Names, known: Collection[str]) -> list[str]:
    for name in given or ():
        if name not in known:
            fail(f"{option} is {name!r}, expected one of {', '.join(known)}")
    return list(given or ())


def _shape(text: str) -> grids.Shape:
    match = re.fullmatch(r"([1-9][0-9]*)[xX]([1-9][0-9]*)", text.strip())
    if match is None:
        fail(f"--shape is {text!r}, expected ROWSxWIDTH, such as 2048x768")
    return int(match[1]), int(match[2])
