"""`normfuse try`."""

from typing import Annotated

import torch
import typer

from normfuse.tools import machine
from normfuse.tools.bench import present
from normfuse.tools.bench.grids import DTYPES
from normfuse.tools.bench.loading import LoadError
from normfuse.tools.bench.models import compare
from normfuse.tools.bench.own_job import OwnJob, Settings, TooLargeError
from normfuse.tools.cli.common import among, fail, progress, served_device, show

_HALVES = ("bfloat16", "float16")


def trial(
    model: Annotated[
        str, typer.Argument(help="The name or folder of a transformers or diffusers model.")
    ],
    train: Annotated[
        bool, typer.Option("--train", help="Time a training step, with its loss and AdamW.")
    ] = False,
    batch: Annotated[int | None, typer.Option(help="The samples in a step.")] = None,
    length: Annotated[int | None, typer.Option(help="The tokens in a sample.")] = None,
    dtype: Annotated[
        str, typer.Option(help=f"The weights' type: one of {', '.join(DTYPES)}.")
    ] = "float32",
    autocast: Annotated[str | None, typer.Option(help=f"One of {', '.join(_HALVES)}.")] = None,
    lora: Annotated[
        int | None, typer.Option(help="Train adapters of this rank on every linear layer.")
    ] = None,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="Train with activation checkpointing.")
    ] = False,
    unpad: Annotated[bool, typer.Option("--unpad", help="Skip padding tokens.")] = False,
    compile: Annotated[
        bool, typer.Option("--compile", help="Time torch.compile too. That takes minutes.")
    ] = False,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Accelerate a model; show what changed, and its output, time and memory beside stock's."""
    target = served_device(device)
    among("--dtype", [dtype], DTYPES)
    among("--autocast", None if autocast is None else [autocast], _HALVES)
    for option, count in (("--batch", batch), ("--length", length), ("--lora", lora)):
        if count is not None and not 0 < count < 1 << 31:
            fail(f"{option} is {count}, expected a number from 1 to {(1 << 31) - 1}")
    train = train or checkpointing or lora is not None
    settings = Settings(
        DTYPES[dtype], train, unpad, batch, length, DTYPES.get(autocast or ""), lora, checkpointing
    )
    with progress() as bar:
        task = bar.add_task("loading, then timing", total=2)
        bar.refresh()
        try:
            job = OwnJob(model, settings, target)
        except LoadError as error:
            fail(f"cannot load {model!r}: {error}")
        bar.update(task, advance=1, refresh=True)
        try:
            # A GPU refuses what does not fit. The system would kill a process, without a word.
            if target.type == "cpu" and (batch or length):
                job.check_memory()
            report, race = compare(job.title, job.work(), compile, noise=True)
        except (MemoryError, torch.OutOfMemoryError) as error:
            needed = error if isinstance(error, TooLargeError) else "more"
            remedies = "--batch or --length" + ", or add --checkpointing or --lora" * train
            has = f"{target} has {machine.memory_bytes(target) / 2**30:,.1f} GiB"
            fail(f"{has}, and stock's step needs {needed}: lower {remedies}")
        except (IndexError, RuntimeError, ValueError) as error:
            fail(f"{model!r} loads, but timing it failed: {type(error).__name__}: {error}")
    show(report, *present.job_tables(race), f"on {machine.backend_status(target)}")
