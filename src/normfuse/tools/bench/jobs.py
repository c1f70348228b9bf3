"""A whole training step, with the model's head and its loss: its peak, and its time."""

import functools
import importlib
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from normfuse import accelerate
from normfuse.tools.bench import clocks
from normfuse.tools.bench.memory import peak_bytes
from normfuse.tools.bench.models import twin, with_liger
from normfuse.tools.bench.results import OURS, Race

# Llama 3.2 1B's proportions, at an eighth of its width.
_SIZES: dict[str, Any] = {
    "num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 16032,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64,
    "tie_word_embeddings": True, "use_cache": False,
}  # fmt: skip
# The base models of BERT, GPT-2 and ViT, at a quarter of their width.
_BASE = {"num_hidden_layers": 12, "hidden_size": 192, "num_attention_heads": 3}
# By name: transformers' model type, its head, and its settings.
_MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "1b": ("llama", "CausalLM", _SIZES),
    "8b": ("llama", "CausalLM", _SIZES | {
        "num_hidden_layers": 32, "intermediate_size": 896, "vocab_size": 8016,
        "tie_word_embeddings": False,
    }),
    "gemma2": ("gemma2", "CausalLM", _SIZES | {
        "num_hidden_layers": 13, "hidden_size": 144, "intermediate_size": 576, "vocab_size": 16000,
        "num_attention_heads": 2,
    }),
    "bert": ("bert", "MaskedLM", _BASE | {"intermediate_size": 768, "vocab_size": 7630}),
    "gpt2": ("gpt2", "CausalLM", _BASE | {
        "vocab_size": 12564, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False,
    }),
    "vit": ("vit", "ImageClassification", _BASE | {"intermediate_size": 768, "num_labels": 250}),
}  # fmt: skip
_TOKENS, _MIB = (4, 256), 1 << 20
_ROUNDS, _FEWEST_ROUNDS, _SECONDS = 60, 5, 180  # long steps get the rounds that fit these seconds


class Job(NamedTuple):
    model: str = "1b"
    lora: bool = False
    precision: str = "float32"  # or "bfloat16" for the weights, or "autocast" to bfloat16
    checkpointing: bool = False
    logits: bool = True

    @property
    def name(self) -> str:
        words = (self.model, "lora", self.precision, "checkpointing", "no-logits")
        changed = [word for word, a, b in zip(words, self, Job(), strict=True) if a != b]
        return "-".join(["job", *changed])


_DECODERS = (
    *(Job(), Job(lora=True), Job(precision="bfloat16"), Job(precision="autocast")),
    *(Job(lora=True, precision="bfloat16"), Job("8b"), Job("gemma2")),
)
JOBS = {
    job.name: job
    for job in (
        *(
            job._replace(checkpointing=checkpointing, logits=logits)
            for logits, job, checkpointing in itertools.product(
                (True, False), _DECODERS, (False, True)
            )
        ),
        *map(Job, ("bert", "vit", "gpt2", "dit")),
    )
}


def is_usual(name: str) -> bool:
    """Whether the job is timed without being named. All of them would take hours."""
    return JOBS[name]._replace(lora=False, checkpointing=False) == Job()


def race(name: str, device: torch.device, compile: bool = False, timed: bool = True) -> Race:
    """Unless `timed`, it has the peaks alone, which have no noise, and no rounds."""
    job = JOBS[name]
    torch.manual_seed(0)
    stock, loss = _dit(device) if job.model == "dit" else _from_transformers(job, device)

    def step(model: Any) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=job.precision == "autocast"):
            value = loss(model)
        value.backward()

    options: dict[str, Any] = {} if job.logits else {"logits": False}
    models = {"stock": stock, **({"stock again": twin(stock)} if timed else {})}
    models[OURS] = accelerate(twin(stock), **options)
    figures: dict[str, float] = {}
    # From here on the gradients exist, and count with the parameters.
    longest = max([_seconds(step, model) for model in models.values()])
    if compile and job.logits:  # or it would repeat the same job's with logits
        compiled, start = twin(stock), time.perf_counter()
        compiled.compile()
        try:
            figures["compile warm-up seconds"] = _seconds(step, compiled)
            models["compile"] = compiled
        except RuntimeError:  # a peer's limits must not end the run
            figures["compile failed after seconds"] = time.perf_counter() - start

    steps = {contender: functools.partial(step, model) for contender, model in models.items()}
    peaks = {each: peak_bytes(steps[each], device) for each in steps if each != "stock again"}
    count = min(_ROUNDS, max(_FEWEST_ROUNDS, int(_SECONDS / longest)))
    rounds = clocks.steps(steps, device, seconds=0, least=count) if timed else {}

    # Last, because Liger patches the module that the other contenders' classes come from.
    if (model := with_liger(stock, device)) is not None:
        step(model)
        peaks["liger"] = peak_bytes(run := functools.partial(step, model), device)
        rounds |= clocks.steps({"liger": run}, device, seconds=0, least=count) if timed else {}

    theirs = peaks.pop("stock")
    shares = {f"{each} peak, % of stock's": 100 * peak / theirs for each, peak in peaks.items()}
    return Race(name, rounds, {"stock peak MiB": theirs / _MIB, **shares, **figures})


Built = tuple[Any, Callable[[Any], torch.Tensor]]  # a model, and from it or a copy to the loss


def _from_transformers(job: Job, device: torch.device) -> Built:
    transformers = importlib.import_module("transformers")
    kind, head, settings = _MODELS[job.model]
    config = transformers.AutoConfig.for_model(kind, **settings)
    dtype = torch.bfloat16 if job.precision == "bfloat16" else torch.float32
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=dtype)
    if job.checkpointing:
        model.gradient_checkpointing_enable()
    if job.lora:  # peft keeps the adapters in float32
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    if job.model == "vit":
        inputs = torch.randn(_TOKENS[0], 3, 224, 224, device=device)
        labels = torch.randint(config.num_labels, _TOKENS[:1], device=device)
    else:
        inputs = labels = torch.randint(config.vocab_size, _TOKENS, device=device)
    return model.to(device).train(), lambda model: model(inputs, labels=labels).loss


def _dit(device: torch.device) -> Built:
    """DiT-B at a quarter of its width, on 256 patches a sample."""
    model = importlib.import_module("diffusers").DiTTransformer2DModel(
        num_attention_heads=3, attention_head_dim=64, num_layers=12, sample_size=32
    )
    noisy, noise = torch.randn(2, _TOKENS[0], 4, 32, 32, device=device)
    steps = torch.arange(_TOKENS[0], device=device)
    return model.to(device).train(), lambda model: F.mse_loss(model(noisy, steps, steps)[0], noise)


def _seconds(step: Callable[[Any], None], model: Any) -> float:
    start = time.perf_counter()
    step(model)
    return time.perf_counter() - start
