"""`normfuse bench`."""

import os
import platform
import re
import tempfile
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import Progress

from normfuse.tools import machine
from normfuse.tools.bench import (
    adapters,
    chart,
    grids,
    host,
    jobs,
    launches,
    losses,
    options,
    present,
    sharded,
    workloads,
)
from normfuse.tools.bench.peers import PEERS
from normfuse.tools.bench.results import Race, Results
from normfuse.tools.bench.run import run, workers
from normfuse.tools.cli.common import among, fail, progress, served_device, show

Names = list[str] | None
_SUITES = (
    "norms",
    "models",
    "loss",
    "head",
    "sharded",
    "adapters",
    "options",
    "launches",
    "host",
    "peaks",
)
# At the least: a cell is first checked against its input, output and their gradients in float64.
_BYTES_AN_ELEMENT = 32


def bench(
    suite: Annotated[str, typer.Argument(help=f"One of {', '.join(_SUITES)}.")] = "norms",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    quick: Annotated[
        bool, typer.Option("--quick", help="Fewer and smaller shapes, and no torch.compile.")
    ] = False,
    op: Annotated[
        Names, typer.Option(help=f"Of {', '.join(grids.OPERATIONS)}. Repeatable.")
    ] = None,
    dtype: Annotated[Names, typer.Option(help=f"Of {', '.join(grids.DTYPES)}. Repeatable.")] = None,
    shape: Annotated[Names, typer.Option(help="ROWSxWIDTH. Repeatable.")] = None,
    peer: Annotated[Names, typer.Option(help=f"Of {', '.join(PEERS)}. Repeatable.")] = None,
    work: Annotated[
        Names,
        typer.Option(
            help=f"For models, of {', '.join(workloads.names())}; "
            "for peaks, of those jobs. Repeatable."
        ),
    ] = None,
    warm_allocator: Annotated[bool, typer.Option(help="Have glibc keep freed memory.")] = True,
    output: Annotated[
        Path | None,
        typer.Option(help="The JSON file; a chart goes beside it. Default: in results/."),
    ] = None,
    load: Annotated[Path | None, typer.Option(help="Show these results, and time nothing.")] = None,
) -> None:
    """Time normfuse beside its peers; print tables, and write JSON results and a chart."""
    if load is not None:
        try:
            show(*present.tables(Results.load(load)))
        except OSError as error:
            fail(f"cannot read {load}: {error.strerror}")
        except ValueError as error:
            fail(str(error))
        return

    target = served_device(device)
    among("the suite", [suite], _SUITES)
    filters = {"--op": op, "--dtype": dtype, "--shape": shape, "--peer": peer, "--work": work}
    for option, given in filters.items():
        owners = ("models", "peaks") if option == "--work" else ("norms",)
        if given and suite not in owners:
            fail(f"{option} is for `normfuse bench {owners[0]}`, and the suite is {suite}")
    if suite == "sharded" and target.type == "cuda" and torch.cuda.device_count() < sharded.RANKS:
        fail(f"the sharded suite needs {sharded.RANKS} GPUs")
    if suite == "launches" and "triton" not in machine.versions():
        fail("the launches suite needs Triton, though no GPU")
    if suite == "host" and target.type != "cpu":
        fail(f"--device is {device!r}, and the host suite runs on the CPU alone")
    offered = [name for name, each in PEERS.items() if target.type in each.devices]
    operations, dtypes = among("--op", op, grids.OPERATIONS), among("--dtype", dtype, grids.DTYPES)
    shapes = [_shape(text, target) for text in shape or ()]
    cells = grids.grid(target, operations, dtypes, shapes, quick)
    peers = among("--peer", peer, offered) or [
        n for n in offered if not quick or not PEERS[n].compiles
    ]
    if suite == "peaks":
        works = among("--work", work, jobs.JOBS) or list(jobs.JOBS)
    else:
        works = among("--work", work, workloads.names()) or workloads.usual_names()
    name = target.type if suite == "norms" else f"{target.type}-{suite}"
    path = _writable(output or Path("results", f"{name}.json"))
    warm_allocator &= platform.libc_ver()[0] == "glibc"  # no other allocator has the setting

    results = Results(
        {
            "device": machine.device_name(target),
            "back end": machine.backend_status(target),
            "threads": torch.get_num_threads(),
            "allocator": "warm" if warm_allocator else "default",
            **machine.versions(),
        }
    )
    try:
        with progress() as bar:
            if suite in ("models", "peaks"):
                race = workloads.race if suite == "models" else partial(jobs.race, timed=False)
                _models(results, works, race, target, not quick, warm_allocator, bar)
            elif suite == "host":
                results.machine["threads"] = 1
                _host(results, quick, warm_allocator, bar)
            elif suite in ("loss", "head"):
                with workers(1, target, warm_allocator) as (pool,):
                    for cell in bar.track(losses.cells(suite, target, quick), description=suite):
                        bar.refresh()
                        running = pool.submit(losses.race, cell, target, not quick)
                        results.races.append(running.result())
            elif suite in ("adapters", "options"):
                results.machine["allocator"] = "default"
                results.races += (adapters if suite == "adapters" else options).races(target)
            elif suite == "launches":
                results.machine["back end"] = "triton, on a stand-in for sm_90's driver"
                with workers(1, torch.device("cpu"), warm_allocator) as (pool,):
                    results.races += pool.submit(launches.races, quick).result()
            elif suite == "sharded":
                results.machine["threads"] = threads = max(
                    1, torch.get_num_threads() // sharded.RANKS
                )
                with workers(sharded.RANKS, target, warm_allocator, threads) as pools:
                    results.races += sharded.races(
                        pools, target, [(64, 256)] if quick else sharded.SHAPES
                    )
            else:
                results.skipped |= {name: "not selected" for name in offered if name not in peers}
                tasks = {n: bar.add_task(n, total=len(cells)) for n in ("compiling", "timing")}

                def advance(phase: str) -> None:
                    bar.update(tasks[phase], advance=1, refresh=True)

                run(results, cells, target, peers, warm_allocator, advance)
    except BrokenProcessPool:
        fail("a worker process died, most likely out of memory: choose fewer or smaller cells")
    except (ArithmeticError, MemoryError, RuntimeError, ValueError) as error:
        # A result was inaccurate, memory ran out, or an operation does not take the shape.
        fail(f"the benchmark stopped: {type(error).__name__}: {error}")
    finally:
        if results.measurements or results.races:  # an interrupted run keeps what it measured
            results.save(path)
    show(*present.tables(results))
    if chart.can_draw(results) and find_spec("matplotlib") is None:
        show(f"wrote {path}; for a chart beside it, pip install matplotlib")
    elif chart.can_draw(results):
        chart.draw(results, path.with_suffix(".png"))
        show(f"wrote {path} and {path.with_suffix('.png')}")
    elif results.races:
        show(f"wrote {path}")


def _models(
    results: Results,
    names: list[str],
    race: Callable[[str, torch.device, bool], Race],
    device: torch.device,
    compile: bool,
    warm_allocator: bool,
    bar: Progress,
) -> None:
    for name in bar.track(names, description="models"):
        bar.refresh()
        with workers(1, device, warm_allocator) as (pool,):
            try:
                results.races.append(pool.submit(race, name, device, compile).result())
            except (ImportError, OSError) as error:  # no transformers, or no such model
                results.skipped[name] = " ".join(str(error).split())


def _host(results: Results, quick: bool, warm_allocator: bool, bar: Progress) -> None:
    with workers(2, torch.device("cpu"), warm_allocator, threads=1) as (native, stand_in):
        parts = dict.fromkeys((host.calls, host.decoding, host.unit_costs), native)
        parts[host.steps] = stand_in
        for part, pool in bar.track(parts.items(), description="host"):
            bar.refresh()
            try:
                results.races += pool.submit(part, quick).result()
            except ImportError as error:  # no transformers, or no Triton
                results.skipped[part.__name__] = " ".join(str(error).split())


def _writable(path: Path) -> Path:
    """Found out now, and not after minutes of timing."""
    try:
        if path.suffix != ".json" or path.is_dir():
            fail(f"--output is {str(path)!r}, expected a file that ends in .json")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        for each in (path, path.with_suffix(".png")):
            if each.is_dir() or (each.exists() and not os.access(each, os.W_OK)):
                fail(f"cannot write {each}: it is a folder, or read-only")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    return path


def _shape(text: str, device: torch.device) -> grids.Shape:
    match = re.fullmatch(r"([1-9][0-9]{0,30})[xX]([1-9][0-9]{0,30})", text.strip())
    if match is None:
        fail(f"--shape is {text!r}, expected ROWSxWIDTH, such as 2048x768")
    rows, width = int(match[1]), int(match[2])
    needed, memory = rows * width * _BYTES_AN_ELEMENT, machine.memory_bytes(device)
    if needed > memory:
        fail(
            f"--shape is {text!r}, which needs at least {needed / 2**30:.3g} GiB of memory, "
            f"and {device} has {memory / 2**30:.3g} GiB"
        )
    return rows, width
