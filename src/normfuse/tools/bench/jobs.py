"""A language model's whole training step, with its head and its loss: its time, and its peak."""

import functools
import importlib
from typing import Any

import torch

from normfuse import accelerate
from normfuse.tools.bench import clocks
from normfuse.tools.bench.memory import peak_bytes
from normfuse.tools.bench.models import twin
from normfuse.tools.bench.results import OURS, Race

# Llama 3.2 1B's proportions, at an eighth of its width.
_SIZES = {
    "num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 16032,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64,
}  # fmt: skip
_TOKENS, _ROUNDS, _MIB = (4, 256), 60, 1 << 20

# By name: whether it has LoRA, and checkpointing.
JOBS = {
    f"job{'-lora' * lora}{'-checkpointing' * checkpointing}": (lora, checkpointing)
    for checkpointing in (False, True)
    for lora in (False, True)
}


def race(name: str, device: torch.device) -> Race:
    stock = _model(*JOBS[name]).to(device).train()
    models = {"stock": stock, "stock again": twin(stock), OURS: accelerate(twin(stock))}
    tokens = torch.randint(_SIZES["vocab_size"], _TOKENS, device=device)
    steps = {contender: functools.partial(_step, m, tokens) for contender, m in models.items()}
    for step in steps.values():  # from here on the gradients exist, and count with the parameters
        step()
    theirs, ours = (peak_bytes(steps[contender], device) for contender in ("stock", OURS))
    figures = {"stock peak MiB": theirs / _MIB, f"{OURS} peak, % of stock's": 100 * ours / theirs}
    return Race(name, clocks.steps(steps, device, seconds=0, least=_ROUNDS), figures)


def _model(lora: bool, checkpointing: bool) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    return model


def _step(model: Any, tokens: torch.Tensor) -> None:
    model(tokens, labels=tokens).loss.backward()
