"""Loading a user's model from Hugging Face, by name or folder, with sample inputs for it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from normfuse.tools.bench.models import Work

SENTENCES = (
    "The ferry left the harbour an hour before the fog came in, and those who had missed it "
    "waited in the cafe by the slipway until the lamps along the sea wall were lit.",
    "Normalise each row, then scale it.",
    "She repaired the old radio with parts from a broken clock.",
    "How long does bread dough need to rise in a cold kitchen?",
)


def pretrained(
    name: str,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    train: bool = False,
    unpad: bool = False,
) -> Work:
    """A text model on a few sentences, or a vision model on random pixels."""
    model = load("AutoModel", name, dtype=dtype).to(device)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        channels = getattr(model.config, "num_channels", 3)
        inputs = {"pixel_values": torch.rand(2, channels, *size, dtype=dtype)}
    elif model.main_input_name == "input_ids":
        tokenizer = load("AutoTokenizer", name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs = dict(tokenizer(list(SENTENCES), padding=True, return_tensors="pt"))
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
    else:
        raise ValueError(f"it takes {model.main_input_name}, expected a text or vision model")
    return Work(model, runner({k: v.to(device) for k, v in inputs.items()}), train, unpad)


def load(auto: str, name: str, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, auto).from_pretrained(name, trust_remote_code=False, **options)


def runner(inputs: Mapping[str, Tensor]) -> Callable[[Any], Tensor]:
    real = inputs["attention_mask"][..., None] if "attention_mask" in inputs else 1
    return lambda model: model(**inputs)[0] * real
