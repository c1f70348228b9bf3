"""The whole models that the benchmark runs, and loading any other from Hugging Face."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normfuse.tools.bench.models import Work, compare
from normfuse.tools.bench.results import Race

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCES = (
    "The ferry left the harbour an hour before the fog came in, and those who had missed it "
    "waited in the cafe by the slipway until the lamps along the sea wall were lit.",
    "Normalise each row, then scale it.",
    "She repaired the old radio with parts from a broken clock.",
    "How long does bread dough need to rise in a cold kitchen?",
)
_NEW_TOKENS = 16


def pretrained(
    name: str,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    train: bool = False,
    unpad: bool = False,
) -> Work:
    """A text model on a few sentences, or a vision model on random pixels."""
    model = _load("AutoModel", name, dtype=dtype).to(device)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        channels = getattr(model.config, "num_channels", 3)
        inputs = {"pixel_values": torch.rand(2, channels, *size, dtype=dtype)}
    elif model.main_input_name == "input_ids":
        tokenizer = _load("AutoTokenizer", name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs = dict(tokenizer(list(_SENTENCES), padding=True, return_tensors="pt"))
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
    else:
        raise ValueError(f"it takes {model.main_input_name}, expected a text or vision model")
    return Work(model, _runner({k: v.to(device) for k, v in inputs.items()}), train, unpad)


def _load(auto: str, name: str, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, auto).from_pretrained(name, trust_remote_code=False, **options)


def _runner(inputs: Mapping[str, Tensor]) -> Callable[[Any], Tensor]:
    real = inputs["attention_mask"][..., None] if "attention_mask" in inputs else 1
    return lambda model: model(**inputs)[0] * real


def _minilm(device: torch.device, train: bool, unpad: bool) -> Work:
    """16x128 tokens. With unpad, lengths are spread evenly from 13 to 128, so 55% are real."""
    lengths = torch.linspace(13 if unpad else 128, 128, 16).round()
    inputs = {
        "input_ids": torch.randint(1000, 30000, (16, 128), device=device),
        "attention_mask": (torch.arange(128) < lengths[:, None]).long().to(device),
    }
    model = _load("AutoModel", _MINILM, dtype=torch.float32).to(device)
    return Work(model, _runner(inputs), train, unpad)


def _encoder(device: torch.device, train: bool) -> Work:
    """torch's defaults at MiniLM's size, on 16x128 tokens."""
    layer = nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True, device=device)
    tokens = torch.randn(16, 128, 384, device=device)
    return Work(nn.TransformerEncoder(layer, 6), lambda model: model(tokens), train)


def _decoding(device: torch.device, auto: str, name: str) -> Work:
    """The output is the tokens."""
    prompt = _load("AutoTokenizer", name)(_SENTENCES[2], return_tensors="pt").to(device)
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
    model = _load(auto, name, dtype=torch.float32).to(device)
    return Work(model, lambda model: model.generate(**prompt, **options))


def _sample(device: torch.device, name: str, train: bool) -> Work:
    return pretrained(name, device=device, train=train)


_MODES = {"inference": False, "training": True}
WORKLOADS: dict[str, Callable[[torch.device], Work]] = {
    **{
        f"minilm-{'unpad-' * unpad}{mode}": functools.partial(_minilm, train=train, unpad=unpad)
        for unpad in (False, True)
        for mode, train in _MODES.items()
    },
    **{f"encoder-{mode}": functools.partial(_encoder, train=t) for mode, t in _MODES.items()},
    "smollm2-decoding": functools.partial(
        _decoding, auto="AutoModelForCausalLM", name="HuggingFaceTB/SmolLM2-135M"
    ),
    "t5-decoding": functools.partial(
        _decoding, auto="AutoModelForSeq2SeqLM", name="google-t5/t5-small"
    ),
    **{
        f"{short}-{mode}": functools.partial(_sample, name=name, train=train)
        for short, name in (
            ("bert", "google-bert/bert-base-uncased"),
            ("distilgpt2", "distilbert/distilgpt2"),
            ("vit", "google/vit-base-patch16-224"),
        )
        for mode, train in _MODES.items()
    },
}


def race(name: str, device: torch.device, compile: bool) -> Race:
    torch.manual_seed(0)
    return compare(name, WORKLOADS[name](device), compile, seconds=20)[1]
