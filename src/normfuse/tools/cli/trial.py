"""`normfuse try`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from normfuse.tools import machine
from normfuse.tools.bench import loading, present
from normfuse.tools.bench.grids import DTYPES
from normfuse.tools.bench.models import compare
from normfuse.tools.cli.common import among, fail, progress, served_device, show


def trial(
    model: Annotated[str, typer.Argument(help="A Hugging Face model's name or folder.")],
    train: Annotated[bool, typer.Option("--train", help="Time a training step.")] = False,
    unpad: Annotated[bool, typer.Option("--unpad", help="Skip padding tokens.")] = False,
    dtype: Annotated[str, typer.Option(help=f"One of {', '.join(DTYPES)}.")] = "float32",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Accelerate a model; show what changed, and its output, time and memory beside stock's."""
    target = served_device(device)
    among("--dtype", [dtype], DTYPES)
    if find_spec("transformers") is None:
        fail("try needs transformers: install normfuse with its extra, as in pip install '.[hf]'")
    with progress() as bar:
        task = bar.add_task("loading, then timing", total=2)
        bar.refresh()
        try:
            work = loading.pretrained(model, DTYPES[dtype], target, train, unpad)
            work.run(work.model)  # some need inputs of other kinds as well
        except Exception as error:  # the hub, the tokenizers and safetensors have their own types
            fail(f"cannot load {model!r}: {' '.join(str(error).split())}")
        bar.update(task, advance=1, refresh=True)
        report, race = compare(f"{'A training step' if train else 'Inference'} in {dtype}", work)
    show(report, present.race_table(race), f"on {machine.backend_status(target)}")
