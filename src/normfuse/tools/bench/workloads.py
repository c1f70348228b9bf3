"""The whole models that the benchmark runs."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from normfuse.tools.bench import glue, jobs, small_models
from normfuse.tools.bench.loading import SENTENCES, load, pretrained, runner
from normfuse.tools.bench.models import Work, compare
from normfuse.tools.bench.results import Race

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_NEW_TOKENS = 16


def _minilm(device: torch.device, train: bool, unpad: bool) -> Work:
    """16x128 tokens. With unpad, lengths are spread evenly from 13 to 128, so 55% are real."""
    lengths = torch.linspace(13 if unpad else 128, 128, 16).round()
    inputs = {
        "input_ids": torch.randint(1000, 30000, (16, 128), device=device),
        "attention_mask": (torch.arange(128) < lengths[:, None]).long().to(device),
    }
    model = load("AutoModel", _MINILM, dtype=torch.float32).to(device)
    return Work(model, runner(inputs), train, unpad)


def _encoder(device: torch.device, train: bool) -> Work:
    """torch's defaults at MiniLM's size, on 16x128 tokens."""
    layer = nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True, device=device)
    tokens = torch.randn(16, 128, 384, device=device)
    return Work(nn.TransformerEncoder(layer, 6), lambda model: model(tokens), train)


def _decoding(device: torch.device, auto: str, name: str) -> Work:
    """The output is the tokens."""
    prompt = load("AutoTokenizer", name)(SENTENCES[2], return_tensors="pt").to(device)
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
    model = load(auto, name, dtype=torch.float32).to(device)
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
    **{
        f"{name}-{str(dtype).removeprefix('torch.')}": functools.partial(
            small_models.work, name, dtype
        )
        for name in small_models.BUILDERS
        for dtype in (torch.float32, torch.bfloat16)
    },
}


def names() -> list[str]:
    return [*WORKLOADS, *jobs.JOBS]


def usual_names() -> list[str]:
    return [*WORKLOADS, *filter(jobs.is_usual, jobs.JOBS)]


def race(name: str, device: torch.device, compile: bool) -> Race:
    torch.manual_seed(0)
    if name in jobs.JOBS:
        return jobs.race(name, device, compile)
    work = WORKLOADS[name](device)
    if name.rpartition("-")[0] in small_models.BUILDERS:
        return glue.compare(name, work, compile)
    return compare(name, work, compile, seconds=20)[1]
