"""`normfuse try`."""

from typing import Annotated

import typer

from normfuse.tools import machine
from normfuse.tools.bench import loading, present
from normfuse.tools.bench.grids import DTYPES
from normfuse.tools.bench.models import compare
from normfuse.tools.cli.common import among, fail, progress, served_device, show


def trial(
    model: Annotated[
        str, typer.Argument(help="The name or folder of a transformers or diffusers model.")
    ],
    train: Annotated[bool, typer.Option("--train", help="Time a training step.")] = False,
    unpad: Annotated[bool, typer.Option("--unpad", help="Skip padding tokens.")] = False,
    dtype: Annotated[str, typer.Option(help=f"One of {', '.join(DTYPES)}.")] = "float32",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Accelerate a model; show what changed, and its output, time and memory beside stock's."""
    target = served_device(device)
    among("--dtype", [dtype], DTYPES)
    with progress() as bar:
        task = bar.add_task("loading, then timing", total=2)
        bar.refresh()
        try:
            work = loading.pretrained(model, DTYPES[dtype], target, train, unpad)
        except loading.LoadError as error:
            fail(f"cannot load {model!r}: {error}")
        bar.update(task, advance=1, refresh=True)
        title = f"{'A training step' if train else 'Inference'} in {dtype}"
        try:
            report, race = compare(title, work)
        except (MemoryError, RuntimeError) as error:  # as when training outgrows the memory
            fail(f"{model!r} loads, but timing it failed: {type(error).__name__}: {error}")
    show(report, present.race_table(race), f"on {machine.backend_status(target)}")
