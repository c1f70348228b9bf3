"""`normfuse try`."""

from typing import Annotated, Any

import torch
import typer

from normfuse import machine
from normfuse.bench.models import compare
from normfuse.cli.common import fail, progress, served_device, show

_SENTENCES = (
    "The ferry left the harbour an hour before the fog came in.",
    "Normalise each row, then scale it.",
    "She repaired the old radio with parts from a broken clock.",
    "How long does bread dough need to rise in a cold kitchen?",
)


def trial(
    model: Annotated[str, typer.Argument(help="A Hugging Face text model's name or folder.")],
) -> None:
    """Accelerate a model; show what changed, the output difference and both times."""
    device = served_device("cpu")
    with progress() as bar:
        task = bar.add_task("loading, then timing", total=2)
        bar.refresh()
        stock, inputs = _load(model)
        bar.update(task, advance=1, refresh=True)
        tables = compare(stock, lambda module: module(**inputs)[0], device)
    show(*tables, f"{len(_SENTENCES)} sentences in float32 on {machine.backend_status(device)}")


def _load(name: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    try:
        import transformers
    except ImportError:
        fail("try needs transformers: install normfuse with its extra, as in pip install '.[hf]'")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
        if model.main_input_name != "input_ids":
            raise ValueError(f"it takes {model.main_input_name}, expected a text model")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs = dict(tokenizer(list(_SENTENCES), padding=True, return_tensors="pt"))
    except Exception as error:  # the hub, the tokenizers and safetensors each have their own types
        fail(f"cannot load {name!r}: {' '.join(str(error).split())}")
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model.eval(), inputs
