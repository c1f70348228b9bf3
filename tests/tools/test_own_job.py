"""`normfuse try` with a job's own settings."""

import re

import pytest
import torch
import transformers
from test_cli import CPU, brief, normfuse  # noqa: F401
from test_try import MODELS, _logging_as_it_was, _small  # noqa: F401

from normfuse.tools import machine
from normfuse.tools.bench import models
from normfuse.tools.bench.memory import peak_bytes
from normfuse.tools.bench.own_job import OwnJob, Settings
from normfuse.tools.cli import trial

pytestmark = pytest.mark.usefixtures("brief")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 2048}


def saved(folder, kind="LlamaForCausalLM", **settings):
    kind = getattr(transformers, kind)
    settings = SIZES | {"num_hidden_layers": 1, "max_position_embeddings": 512} | settings
    kind(kind.config_class(**settings)).save_pretrained(folder)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the a it".split()
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


def share(output, contender):
    return int(re.search(rf"^ *{contender} .* (\d+)% *$", output, re.M)[1])


def test_a_fine_tune_with_its_loss(tmp_path, calls):
    job = ("--batch", 3, "--length", 100, "--lora", 4, "--checkpointing")
    output = normfuse("try", saved(tmp_path), *job)
    assert "with its own loss, 3x100 tokens, float32, LoRA of rank 4, checkpointing" in output
    assert re.search(r"stock again \(the noise\) .* \d\.\d\dx \(quartiles", output)
    assert share(output, "stock") == 100 and share(output, "normfuse") < 60
    assert calls["cross_entropy"] and "adapter" in output


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BertForMaskedLM", {}),
        ("BertForSequenceClassification", {"num_labels": 3}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForTokenClassification", {"num_labels": 5}),
        ("T5ForConditionalGeneration", {"d_ff": 16, "d_kv": 4, "num_decoder_layers": 1}),
        ("ViTForImageClassification", {"image_size": 32}),
    ],
)
def test_each_head_gets_its_labels(kind, settings, tmp_path):
    job = OwnJob(str(saved(tmp_path, kind, **settings)), Settings(train=True, batch=5), CPU)
    loss = job.work().forward(job.model)
    assert "its own loss" in job.title and loss.shape == () and loss.isfinite()


@pytest.mark.parametrize("unpad", [False, True])
def test_the_step_has_the_size_and_the_types_that_were_asked_for(unpad, tmp_path):
    settings = Settings(unpad=unpad, batch=7, length=90, autocast=torch.bfloat16)
    job, seen = OwnJob(str(saved(tmp_path, "BertModel")), settings, CPU), []
    job.model.pooler.dense.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    y = job.work().forward(job.model)
    assert y.shape == (7, 90, 32) and seen == [torch.bfloat16]
    assert (y == 0).all(-1).any() == unpad


def test_a_diffusers_model_at_another_batch(tmp_path):
    MODELS["flux"]().save_pretrained(tmp_path)
    job = OwnJob(str(tmp_path), Settings(train=True, batch=3, lora=2, checkpointing=True), CPU)
    job.work().forward(job.model.train()).backward()
    trained = [name for name, p in job.model.named_parameters() if p.grad is not None]
    assert "a mean square as the loss, 3 samples" in job.title
    assert trained and all("lora" in name for name in trained) and job.model.gradient_checkpointing
    assert "--length is for text" in normfuse("try", tmp_path, "--length", 8, status=1)


def test_the_compiler_gets_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward: forward)
    output = normfuse("try", saved(tmp_path), "--train", "--compile")
    assert share(output, "torch.compile alone") == 100


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_estimate_is_near_the_peak(checkpointing, tmp_path):
    settings = Settings(train=True, batch=6, length=200, checkpointing=checkpointing)
    job = OwnJob(str(saved(tmp_path)), settings, CPU)
    work, estimate = job.work(), job.bytes_needed()
    peak = peak_bytes(lambda: work.forward(job.model).backward(), CPU)
    assert 0.8 * peak < estimate < 1.3 * peak


def test_a_job_that_is_too_large_gets_one_line(tmp_path, monkeypatch):
    def refusal(*job):
        (line,) = normfuse("try", tmp_path, "--train", *job, status=1).splitlines()
        return line

    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    saved(tmp_path)
    assert "at most 512 tokens, and --length is 513" in refusal("--length", 513)
    monkeypatch.setattr(machine, "memory_bytes", lambda _: 8 << 30)
    line = refusal("--batch", 10**6, "--length", 512)
    assert re.search(r"cpu has 8.0 GiB, and stock's step needs about [\d,.]+ GiB: lower --b", line)
    monkeypatch.setattr(trial, "compare", exhausted)
    assert "stock's step needs more: lower --batch" in refusal()


def test_the_contenders_share_one_optimizer(tmp_path):
    job = OwnJob(str(saved(tmp_path)), Settings(train=True), CPU)
    weights = sum(p.nbytes for p in job.model.parameters()) / 2**20
    race = models.compare("", job.work(), noise=True)[1]
    assert race.figures[models.HELD] == pytest.approx(3 * weights, rel=0.01)
