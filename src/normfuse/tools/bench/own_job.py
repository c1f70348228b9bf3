"""A user's model at their own batch and settings, for `normfuse try`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.tools import machine
from normfuse.tools.bench import loading
from normfuse.tools.bench.loading import Inputs, LoadError
from normfuse.tools.bench.memory import peak_bytes
from normfuse.tools.bench.models import Work, mean_square

_PROBED_TOKENS = 32
_BACKWARD = 1.25  # a step's peak over its forward's, which the logits' gradient can bring to 1.5


class TooLargeError(MemoryError):
    """Its text is the memory that the job would need."""


class Settings(NamedTuple):
    dtype: torch.dtype = torch.float32
    train: bool = False
    unpad: bool = False
    batch: int | None = None  # by default, the samples' own
    length: int | None = None
    autocast: torch.dtype | None = None
    lora: int | None = None  # the rank
    checkpointing: bool = False


class OwnJob:
    """Raises LoadError if the model does not load, or does not take the settings."""

    def __init__(self, name: str, settings: Settings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        model, samples = loading.with_samples(name, settings.dtype, settings.unpad, settings.train)
        self._is_text = "input_ids" in samples
        if settings.length and not self._is_text:
            raise LoadError("it takes no tokens, and --length is for text models")
        longest = getattr(model.config, "max_position_embeddings", None)
        if settings.length and longest and 0 < longest < settings.length:
            raise LoadError(f"it takes at most {longest} tokens, and --length is {settings.length}")

        self._has_loss = settings.train and loading.has_loss(model)
        self.model = _for_training(model, settings) if settings.train else model
        self._samples = loading.moved(samples, device)
        logits = loading.tried(self.model, self._samples, device)
        self._classes, self._per_token = logits.size(-1), logits.ndim == 3
        first = next(iter(samples.values()))
        self._count, self.batch = len(first), settings.batch or len(first)
        self.length = settings.length or (first.size(1) if self._is_text else 1)

    @property
    def title(self) -> str:
        _, train, unpad, _, _, autocast, lora, checkpointing = self.settings
        size = f"{self.batch}x{self.length} tokens" if self._is_text else f"{self.batch} samples"
        loss = "its own loss" if self._has_loss else "a mean square as the loss"
        words = [f"A training step with {loss}" if train else "Inference", size]
        words += [str(self.settings.dtype), f"{autocast} autocast" * bool(autocast)]
        words += [f"LoRA of rank {lora}" * bool(lora), "checkpointing" * checkpointing]
        return ", ".join(filter(None, [*words, "unpad" * unpad])).replace("torch.", "")

    def work(self, batch: int | None = None, length: int | None = None) -> Work:
        """A training job's outputs are compared on the samples, because its logits may be huge."""
        train, unpad, autocast = self.settings.train, self.settings.unpad, self.settings.autocast
        inputs = self._inputs(batch or self.batch, length or self.settings.length)
        run = loading.runner(self._samples if train else inputs)
        loss = functools.partial(mean_square, loading.runner(inputs))
        if self._has_loss:
            loss = functools.partial(_own_loss, {**inputs, "labels": self._labels(inputs)})
        return Work(self.model, run, train, unpad, loss, autocast)

    def check_memory(self) -> None:
        if (needed := self.bytes_needed()) > machine.memory_bytes(self.device):
            raise TooLargeError(f"about {needed / 2**30:,.1f} GiB")

    def bytes_needed(self) -> float:
        """An estimate of stock's peak, from what one more short sample adds to a forward."""
        train, tokens = self.settings.train, min(self.length, _PROBED_TOKENS)
        peaks = []
        for batch in (1, 2):
            work = self.work(batch, tokens if self._is_text else None)
            forward = functools.partial(work.forward, self.model.train(train))
            peaks.append(peak_bytes(torch.set_grad_enabled(train)(forward), self.device))
        activations = (peaks[1] - peaks[0]) * self.batch * self.length / tokens
        # A trained weight has a gradient, and AdamW's two moments.
        held = sum(p.nbytes * (1 + 3 * train * p.requires_grad) for p in self.model.parameters())
        return float(held + activations * (_BACKWARD if train else 1))

    def _inputs(self, batch: int, length: int | None) -> Inputs:
        """The samples, repeated. A given length has no padding, unless that is to be skipped."""

        def resized(name: str, x: Any) -> Any:
            if isinstance(x, dict):
                return {name: resized(name, each) for name, each in x.items()}
            if len(x) != self._count:  # the same for every sample
                return x
            x = x[torch.arange(batch) % self._count]
            if not length:
                return x
            if not self.settings.unpad:
                longest = self._samples.get("attention_mask", x).sum(1).argmax()
                x = self._samples[name][longest].expand(batch, -1)
            return x[:, torch.arange(length) * x.size(1) // length].contiguous()

        return {name: resized(name, x) for name, x in self._samples.items()}

    def _labels(self, inputs: Inputs) -> Tensor:
        shape = next(iter(inputs.values())).shape[: 2 if self._per_token else 1]
        if self._classes == 1:  # a regression
            return torch.randn(shape, dtype=self.settings.dtype, device=self.device)
        labels = torch.randint(self._classes, shape, device=self.device)
        if self._per_token and "attention_mask" in inputs:
            labels[inputs["attention_mask"] == 0] = -100
        return labels


def _own_loss(inputs: Inputs, model: Any) -> Any:
    return model(**inputs).loss


def _for_training(model: Any, settings: Settings) -> Any:
    if getattr(model.config, "use_cache", False):
        model.config.use_cache = False
    if settings.checkpointing:
        with loading.step("it cannot be checkpointed"):
            ours = getattr(model, "gradient_checkpointing_enable", None)  # diffusers' name differs
            (ours or model.enable_gradient_checkpointing)()
    if not settings.lora:
        return model
    peft = loading.installed("peft")
    with loading.step("it cannot be given LoRA"):
        config = peft.LoraConfig(r=settings.lora, target_modules="all-linear")
        return peft.get_peft_model(model, config)
