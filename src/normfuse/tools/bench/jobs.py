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
from normfuse.tools.bench.models import Liger, Work, compare, twin
from normfuse.tools.bench.results import AGAIN, OURS, Race


class _Model(NamedTuple):
    """A GPU runs it at its real size, and a CPU with the same proportions at a fraction of that."""

    kind: str  # transformers' model type
    head: str
    real: dict[str, Any]
    narrow: dict[str, Any]
    batch: tuple[int, int] = (4, 2048)  # on a GPU: samples, and the tokens of each


def _decoder(layers: int, width: int, mlp: int, vocabulary: int, *heads: int) -> dict[str, Any]:
    """`heads` are those of the queries and of the keys, and their size."""
    return {
        "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp,
        "vocab_size": vocabulary, "num_attention_heads": heads[0], "num_key_value_heads": heads[1],
        "head_dim": heads[2], "tie_word_embeddings": True, "use_cache": False,
    }  # fmt: skip


_UNTIED, _QUARTER = {"tie_word_embeddings": False}, {"hidden_size": 192, "num_attention_heads": 3}
_GPT2 = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
# Llama 3.2 1B, Llama 3 8B, Gemma 2 2B, Qwen3 0.6B, and the base models of the others.
_MODELS = {
    "1b": _Model(
        "llama", "CausalLM", _decoder(16, 2048, 8192, 128256, 32, 8, 64),
        _decoder(16, 256, 1024, 16032, 4, 1, 64),
    ),
    "8b": _Model(
        "llama", "CausalLM", _decoder(32, 4096, 14336, 128256, 32, 8, 128) | _UNTIED,
        _decoder(32, 256, 896, 8016, 4, 1, 64) | _UNTIED,
    ),
    "gemma2": _Model(
        "gemma2", "CausalLM", _decoder(26, 2304, 9216, 256000, 8, 4, 256),
        _decoder(13, 144, 576, 16000, 2, 1, 64), (2, 2048),
    ),
    "qwen3": _Model(
        "qwen3", "CausalLM", _decoder(28, 1024, 3072, 151936, 16, 8, 128),
        _decoder(14, 128, 384, 18992, 2, 1, 128),
    ),
    "bert": _Model(
        "bert", "MaskedLM", {}, _QUARTER | {"intermediate_size": 768, "vocab_size": 7630}, (64, 512)
    ),
    "gpt2": _Model("gpt2", "CausalLM", _GPT2, _QUARTER | _GPT2 | {"vocab_size": 12564}, (16, 1024)),
    "vit": _Model(
        "vit", "ImageClassification", {"num_labels": 1000},
        _QUARTER | {"intermediate_size": 768, "num_labels": 250}, (128, 0),
    ),
}  # fmt: skip
_TOKENS, _DIT_BATCH, _MIB = (4, 256), 128, 1 << 20
_NEW_TOKENS = 16
_SHORT = 8  # a short job has this many times fewer tokens or images
_ROUNDS, _FEWEST_ROUNDS = 60, 5
_SECONDS = {"cpu": 45, "cuda": 0.5}  # long steps get the rounds that fit these


class Job(NamedTuple):
    model: str = "1b"
    lora: bool = False
    precision: str = "float32"  # or "bfloat16" for the weights, or "autocast" to bfloat16
    checkpointing: bool = False
    logits: bool = True
    short: bool = False

    @property
    def name(self) -> str:
        words = (self.model, "lora", self.precision, "checkpointing", "no-logits", "short")
        changed = [word for word, a, b in zip(words, self, Job(), strict=True) if a != b]
        return "-".join(["job", *changed])

    @property
    def title(self) -> str:
        words = self.name.replace("no-logits", "no logits").replace("lora", "LoRA").split("-")[1:]
        return ", ".join(words if self.lora else ["full fine-tune", *words])


_DECODERS = (
    *(Job(), Job(lora=True), Job(precision="bfloat16"), Job(precision="autocast")),
    *(Job(lora=True, precision="bfloat16"), Job("8b"), Job("gemma2")),
    *(Job(model, precision="bfloat16") for model in ("gemma2", "qwen3")),
    Job("8b", lora=True, precision="bfloat16"),
)
_OTHERS = [
    Job(model, precision=precision)
    for model in ("bert", "vit", "gpt2", "dit")
    for precision in ("float32", "autocast")
]
_FULL = [
    job._replace(checkpointing=checkpointing, logits=logits)
    for logits, job, checkpointing in itertools.product((True, False), _DECODERS, (False, True))
] + _OTHERS
_SHORTER = [job._replace(short=True) for job in _FULL if job.precision != "float32" and job.logits]
JOBS = {job.name: job for job in (*_FULL, *_SHORTER)}


def is_usual(name: str) -> bool:
    """Whether the job is timed without being named. All of them would take hours."""
    return JOBS[name]._replace(lora=False, checkpointing=False) == Job()


def race(name: str, device: torch.device, compile: bool = False, timed: bool = True) -> Race:
    """Unless `timed`, it has the peaks alone, which have no noise, and no rounds."""
    contest = Contest(name, device)
    if compile and contest.job.logits:  # or it would repeat the same job's with logits
        contest.add_compiled()
    return contest.race(timed)


def decoding(job: Job, device: torch.device, least: bool = False) -> Race:
    """Greedy decoding of one sequence, whose tokens are the output."""
    with device:
        model, prompt = _model(job, device.type == "cuda", least), torch.randint(1000, (1, 16))
    count = 2 if least else _NEW_TOKENS
    options = {"min_new_tokens": count, "max_new_tokens": count, "use_cache": True}
    work = Work(model, lambda model: model.generate(prompt, pad_token_id=0, **options))
    return compare(f"{job.model}, decoding {count} tokens", work, seconds=0, noise=True)[1]


class Contest:
    """A job's contenders. The `least` job has one layer, and two samples of two tokens."""

    def __init__(self, name: str, device: torch.device, least: bool = False) -> None:
        self.name, self.job, self.device = name, JOBS[name], device
        build = _dit if self.job.model == "dit" else _transformers
        torch.manual_seed(0)
        with device:
            self._stock, self._loss = build(self.job, device.type == "cuda", least)
        ours = accelerate(twin(self._stock), logits=self.job.logits)
        models = {"stock": self._stock, AGAIN: twin(self._stock), OURS: ours}
        self.figures: dict[str, float] = {}
        self.steps: dict[str, Callable[[], Any]] = {
            contender: functools.partial(self._step, model) for contender, model in models.items()
        }
        if liger := Liger.of(self._stock, device):
            self.steps["liger"] = functools.partial(liger.run, self._step)

    def add_compiled(self) -> None:
        compiled, start = twin(self._stock), time.perf_counter()
        compiled.compile()
        try:
            self._step(compiled)
            self.figures["compile warm-up seconds"] = time.perf_counter() - start
            self.steps["compile"] = functools.partial(self._step, compiled)
        except RuntimeError:  # a peer's limits must not end the run
            self.figures["compile failed after seconds"] = time.perf_counter() - start

    def race(self, timed: bool = True) -> Race:
        measured = {name: step for name, step in self.steps.items() if name != AGAIN}
        # From here on the gradients exist, and count with the parameters.
        for contender, step in measured.items():
            torch.manual_seed(0)
            self.figures[f"{contender} loss"] = float(step())
        peaks = {name: peak_bytes(step, self.device) for name, step in measured.items()}
        theirs, rounds = peaks.pop("stock"), {}
        if timed:
            once = clocks.steps({AGAIN: self.steps[AGAIN]}, self.device, 0, 1)[AGAIN][0]
            count = min(_ROUNDS, max(_FEWEST_ROUNDS, int(_SECONDS[self.device.type] / once)))
            rounds = clocks.steps(self.steps, self.device, seconds=0, least=count)
        shares = {f"{n} peak, % of stock's": 100 * peak / theirs for n, peak in peaks.items()}
        return Race(self.name, rounds, {"stock peak MiB": theirs / _MIB, **shares, **self.figures})

    def _step(self, model: Any) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.job.precision == "autocast"):
            loss = self._loss(model)
        loss.backward()
        return loss.detach()


Built = tuple[Any, Callable[[Any], torch.Tensor]]  # a model, and from it or a copy to the loss


def _model(job: Job, real: bool, least: bool) -> Any:
    transformers, shape = importlib.import_module("transformers"), _MODELS[job.model]
    settings = (shape.real if real else shape.narrow) | ({"num_hidden_layers": 1} if least else {})
    config = transformers.AutoConfig.for_model(shape.kind, **settings)
    dtype = torch.bfloat16 if job.precision == "bfloat16" else torch.float32
    model = getattr(transformers, f"AutoModelFor{shape.head}").from_config(config, dtype=dtype)
    if job.checkpointing:
        model.gradient_checkpointing_enable()
    if job.lora:  # peft keeps the adapters in float32
        peft, rank = importlib.import_module("peft"), 16 if real else 2
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    return model


def _transformers(job: Job, real: bool, least: bool) -> Built:
    model = _model(job, real, least)
    samples, tokens = _batch(job, least, *_MODELS[job.model].batch if real else _TOKENS)
    if job.model == "vit":
        inputs = torch.randn(samples, 3, 224, 224)
        labels = torch.randint(model.config.num_labels, (samples,))
    else:
        inputs = labels = torch.randint(model.config.vocab_size, (samples, tokens))
    return model.train(), lambda model: model(inputs, labels=labels).loss


def _dit(job: Job, real: bool, least: bool) -> Built:
    """DiT-B, on 256 patches a sample."""
    model = importlib.import_module("diffusers").DiTTransformer2DModel(
        12 if real else 3, attention_head_dim=64, num_layers=1 if least else 12, sample_size=32
    )
    samples = _batch(job, least, _DIT_BATCH if real else _TOKENS[0], 0)[0]
    (noisy, noise), steps = torch.randn(2, samples, 4, 32, 32), torch.arange(samples)
    model = torch.nn.Module.to(model, noisy.device).train()
    return model, lambda model: F.mse_loss(model(noisy, steps, steps)[0], noise)


def _batch(job: Job, least: bool, samples: int, tokens: int) -> tuple[int, int]:
    if least:
        return 2, 2
    if not job.short:
        return samples, tokens
    return max(1, samples // _SHORT), tokens * min(samples, _SHORT) // _SHORT
