"""Whole models, trained on the Triton kernels by a GPU's rules, against stock."""

import copy
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import diffusion_models
import peft
import pytest
import torch
from architectures import NEARLY_NONE, tiny
from conftest import INTERPRETED, ON_GPU
from torch import nn
from transformers import AutoModelForCausalLM

from normfuse import accelerate, report
from normfuse.accelerate.probe.running import noise
from normfuse.accelerate.recognize import norms
from normfuse.ops import OPERATIONS, checks
from normfuse.ops.width_sharded import SHARDED
from normfuse.runtime import bound
from normfuse.tools.bench.memory import SavedBytes

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Mismatch dtype")
on_triton = pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)


def text(kind, tokens=6, **settings):
    real = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 2]])
    inputs = {"input_ids": torch.randint(3, 60, real.shape), "attention_mask": real.long()}
    return tiny(kind, **{"num_hidden_layers": 1, "use_cache": False} | settings), inputs


def language(kind, **settings):
    tokens = torch.randint(3, 60, (2, 6))
    model = tiny(kind, AutoModelForCausalLM, num_hidden_layers=1, use_cache=False, **settings)
    return model, {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 15, -100)}


def vision(kind, **settings):
    return tiny(kind, **settings), {"pixel_values": torch.randn(2, 3, 32, 32)}


def channels_last_unet():
    model, inputs = diffusion_models.tiny("UNet2DModel")
    inputs["sample"] = inputs["sample"][:1].contiguous(memory_format=torch.channels_last)
    inputs["timestep"] = inputs["timestep"][:1]
    return nn.Module.to(model, memory_format=torch.channels_last), inputs


class CastingNorm(nn.RMSNorm):
    """It saves a copy of its input, so its caller may change that in place."""

    def forward(self, x):
        x = x * 1
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        c = x - x.mean(1, keepdim=True)
        n = c / torch.sqrt(c.pow(2).mean(1, keepdim=True) + self.eps)
        return self.weight[:, None] * n + self.bias[:, None]


class HandWritten(nn.Module):
    """torch's own layer, a scale for each token, a sum in place, and a norm of channels."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, NEARLY_NONE, "gelu", batch_first=True)
        self.norm, self.bare = CastingNorm(16), nn.LayerNorm(16, elementwise_affine=False)
        self.scale, self.channels = nn.Linear(16, 16), ChannelsFirst(5)

    def forward(self, x):
        h = self.layer(x) * 2
        h = self.bare(h) * (1 + self.scale(x)) + x
        h += self.scale(self.norm(h))
        return (self.channels(h),)


MAMBA = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4}
# What makes each model and its inputs, and the operations whose backward kernels must run in it.
MODELS = {
    "llama": (functools.partial(text, "llama"), "plain_norm add_norm glu rotary"),
    "llama's loss": (functools.partial(language, "llama"), "add_norm glu cross_entropy"),
    "gemma2's loss": (
        functools.partial(language, "gemma2", final_logit_softcapping=0.5),
        "add_norm glu cross_entropy",
    ),
    "qwen3": (functools.partial(text, "qwen3"), "add_norm glu rotary_norm"),
    "phi3": (functools.partial(text, "phi3"), "add_norm packed_glu rotary"),
    "glm4": (functools.partial(text, "glm4"), "packed_glu rotary"),
    "mixtral": (functools.partial(text, "mixtral"), "packed_glu"),
    "gpt-oss": (functools.partial(text, "gpt_oss"), "clamped_glu"),
    "modernbert": (functools.partial(text, "modernbert"), "add_norm packed_glu rotary"),
    "bert": (functools.partial(text, "bert"), "add_norm activation"),
    "eager bert": (
        functools.partial(text, "bert", p=0.0, attn_implementation="eager"),
        "add_norm activation",
    ),
    "gpt2": (functools.partial(text, "gpt2"), "add_norm activation"),
    "clip": (functools.partial(text, "clip_text_model"), "add_norm activation"),
    "mamba2": (functools.partial(text, "mamba2", **MAMBA), "gated_norm"),
    "dinov2": (functools.partial(vision, "dinov2", num_hidden_layers=1), "scaled_add_norm"),
    "convnext": (
        functools.partial(vision, "convnext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2),
        "plain_norm activation scaled_add",
    ),
    "unet": (channels_last_unet, "group_norm"),
    "dit": (
        functools.partial(diffusion_models.tiny, "DiTTransformer2DModel"),
        "sample_adaptive_norm add_adaptive_norm activation scaled_add",
    ),
    "flux": (
        functools.partial(diffusion_models.tiny, "FluxTransformer2DModel"),
        "add_adaptive_norm rotary rotary_norm",
    ),
    "hand-written": (
        lambda: (HandWritten(), {"x": torch.randn(2, 5, 16)}),
        "plain_norm add_norm adaptive_norm channel_norm activation",
    ),
}


def built(name, kernels):
    model, inputs = MODELS[name][0]()
    return model.to(kernels.device), {n: x.to(kernels.device) for n, x in inputs.items()}


def trained(model, inputs, steps=2, autocast=None):
    """The last output and gradients. The first step binds each kernel, and the next finds it."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(next(model.parameters()).device.type, autocast, bool(autocast)):
            y = model(**inputs)[0]
        if "attention_mask" in inputs:
            y = y * inputs["attention_mask"][..., None]
        (y.float() * noise(*y.shape).to(y.device) if y.ndim else y).mean().backward()
        optimizer.step()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": y.detach(), **gradients}


def errors(got, expected):
    """Each tensor's own relative error. A key's bias has a gradient of zero, but for rounding."""
    assert got.keys() == expected.keys() and len(got) > 5
    floor = 1e-3 * max(t.norm() for name, t in expected.items() if name != "output")
    found = {n: float((got[n] - t).norm() / t.norm().clamp(floor)) for n, t in expected.items()}
    assert all(map(torch.isfinite, torch.tensor(list(found.values())))), found
    return found


def assert_stocks(got, expected):
    assert {name: e for name, e in errors(got, expected).items() if e > 5e-4} == {}


def differentiated():
    calls = {call for call in bound.cache.values() if call._backwards}
    assert {call.backend for call in calls} == {"triton"}
    return {call.operation.NAME for call in calls}


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def cudas_autocast(kernels, monkeypatch):
    """It runs the norms in float32, and the CPU's does not."""

    def in_float32(operator):
        def run(*args):
            with torch.autocast("cpu", enabled=False):
                return operator(*(a.float() if torch.is_tensor(a) else a for a in args))

        return run

    def forget():
        checks.autocast_matters.cache_clear()
        checks._under_autocast.cache_clear()

    monkeypatch.setattr(norms._formulas, "_verdicts", {})
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("layer_norm", "group_norm"):
            library.impl(name, in_float32(getattr(torch.ops.aten, name)), "AutocastCPU")
        forget()
        assert checks.autocast_matters()
        yield
    forget()


def test_the_models_reach_every_operation():
    reached = {name for _, names in MODELS.values() for name in names.split()}
    assert reached == {kind.NAME for kind in OPERATIONS if kind not in SHARDED.values()}


@on_triton
@pytest.mark.parametrize("name", MODELS)
def test_training(name, kernels, at_any_size):
    stock, inputs = built(name, kernels)
    steps = 1 if name == "unet" else 2  # whose many norms find each other's kernels
    got = trained(accelerate(copy.deepcopy(stock)), inputs, steps)
    assert_stocks(got, trained(stock, inputs, steps))
    assert differentiated() >= set(MODELS[name][1].split())


@on_triton
@pytest.mark.parametrize("name", ["llama's loss", "gemma2's loss"])
def test_without_logits(name, kernels, at_any_size):
    stock, inputs = built(name, kernels)
    fused = accelerate(copy.deepcopy(stock), logits=False)
    assert_stocks(trained(fused, inputs), trained(stock, inputs))
    assert fused(**inputs).logits is None and kernels.calls["cross_entropy"]


@on_triton
@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA with dropout"])
def test_backward_makes_the_norms_and_the_gates_results_again(lora, kernels, at_any_size):
    stock, inputs = built("llama's loss", kernels)
    if lora:
        options = {"lora_dropout": NEARLY_NONE, "init_lora_weights": False}
        stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", **options))
        stock.get_input_embeddings().requires_grad_()
    fused = accelerate(copy.deepcopy(stock))
    assert_stocks(trained(fused, inputs, 1), trained(stock, inputs, 1))
    loss = fused(**inputs).loss
    kernels.calls.clear()
    loss.backward()
    assert kernels.calls.remade >= 2 and kernels.calls["glu"] >= 2
    assert {e.applied for e in report(fused) if e.kind == "adapter"} == ({True} if lora else set())


@on_triton
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_unpad(name, kernels, at_any_size):
    stock, inputs = built(name, kernels)
    fused, rows = accelerate(copy.deepcopy(stock), unpad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: rows.append(t.shape) or t, lambda t: t):
        got = trained(fused, inputs)
    assert_stocks(got, trained(stock, inputs))
    assert (1, 10, 32) in rows and differentiated() >= set(MODELS[name][1].split())


@on_triton
@pytest.mark.parametrize(
    ("name", "lora", "reentrant"),
    [
        ("phi3", True, False),
        ("qwen3", True, True),
        ("bert", True, None),
        ("mixtral", False, False),
        ("llama's loss", True, False),
    ],
)
def test_lora_and_checkpointing(name, lora, reentrant, kernels, at_any_size):
    stock, inputs = built(name, kernels)
    if reentrant is not None:
        stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        stock = peft.get_peft_model(stock, config)
    assert_stocks(trained(accelerate(copy.deepcopy(stock)), inputs), trained(stock, inputs))
    assert differentiated() >= set(MODELS[name][1].split())


@on_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["phi3", "bert", "convnext", "dit", "llama's loss"])
def test_autocast(name, dtype, kernels, at_any_size, cudas_autocast):
    """Both are judged by how far they are from float32."""
    stock, inputs = built(name, kernels)
    exact = trained(copy.deepcopy(stock), inputs, 1)
    got, expected = (
        trained(m, inputs, 1, dtype) for m in (accelerate(copy.deepcopy(stock)), stock)
    )
    assert got["output"].dtype == expected["output"].dtype
    ours, theirs = errors(got, exact), errors(expected, exact)
    allowed = {n: 3 * error + 2 * torch.finfo(dtype).eps for n, error in theirs.items()}
    assert {n: error for n, error in ours.items() if error > allowed[n]} == {}
    assert differentiated() >= set(MODELS[name][1].split())


@on_triton
def test_a_packed_gate_at_the_shipped_sizes(kernels):
    stock, inputs = text("phi3", 128, intermediate_size=1 << 14, max_position_embeddings=128)
    stock, inputs = stock.to(kernels.device), {n: x.to(kernels.device) for n, x in inputs.items()}
    assert_stocks(trained(accelerate(copy.deepcopy(stock)), inputs, 1), trained(stock, inputs, 1))
    assert differentiated() >= {"add_norm", "packed_glu", "rotary"}


@on_triton
def test_gelu_without_dropout_is_fused_where_that_saves_memory(kernels):
    stock = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)).to(kernels.device)
    fused, x, saved = accelerate(copy.deepcopy(stock)), kernels.randn(4096, 64), []
    for model in (fused, stock):
        with SavedBytes([x, *model.parameters()]) as counter:
            model(x)
        saved.append(counter.total // (4096 * 1024 * 4))
    assert saved == [1, 2] and kernels.calls == {"activation": 1}
    with torch.no_grad():
        fused(x)
    fused.requires_grad_(False)(x)
    assert kernels.calls == {"activation": 1}


@on_triton
@pytest.mark.parametrize("keeps", [False, True], ids=["contiguous result", "torch's own"])
def test_channels_last_group_norm_has_stocks_layout(keeps, kernels, at_any_size, monkeypatch):
    if not keeps:  # as on a GPU, in some releases of torch
        real = torch.group_norm
        monkeypatch.setattr(torch, "group_norm", lambda x, *rest: real(x.contiguous(), *rest))
    stock = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()).to(kernels.device)
    x = kernels.randn(2, 5, 5, 8, grad=True).movedim(-1, 1)
    got, expected = accelerate(copy.deepcopy(stock))(x), stock(x)
    torch.testing.assert_close(got, expected, check_stride=True)
    assert kernels.calls == {"group_norm": 1}


README = re.search(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S
)
AGAINST_STOCK = """
from normfuse.runtime.bound import cache
ran = {{(call.backend, call.operation.KERNEL) for call in cache.values() if call._backwards}}
assert ran == {{("{backend}", kernel) for kernel in "{kernels}".split()}}, ran
# The loss launches its backward kernel itself, to write the gradient over the logits.
losses = [call for call in cache.values() if call.operation.KERNEL == "cross_entropy"]
assert any("dinput" in names for call in losses for names in call._launchers) == {has_loss}
ours = [p.grad for p in model.parameters()]
normfuse.restore(model).zero_grad()
model(tokens, labels=tokens).loss.backward()
worst = max((a - p.grad).norm() / p.grad.norm() for a, p in zip(ours, model.parameters()))
assert worst < 1e-3, worst
"""


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.hub), "triton"])
def test_the_readmes_example_has_stocks_gradients(backend, tmp_path):
    """In a fresh process, at the shipped sizes, and in float32 so that the two can be compared."""
    code = README[1].replace('135M")', '135M", dtype="float32")')
    if backend == "triton":
        sizes = {"hidden_size": 256, "vocab_size": 1000, "num_hidden_layers": 1, "head_dim": 64}
        tiny("llama", AutoModelForCausalLM, p=0.0, **sizes).save_pretrained(tmp_path)
        code = code.replace("HuggingFaceTB/SmolLM2-135M", str(tmp_path))
        code = f"import normfuse.backends; normfuse.backends.NATIVE['cpu'] = 'triton'\n{code}"
    # By a GPU's rules, this gate and these logits are too small.
    kernels = "norm rotary" if backend == "triton" else "norm rotary glu"
    check = AGAINST_STOCK.format(backend=backend, kernels=kernels, has_loss=backend == "cpu")
    (path := tmp_path / "example.py").write_text(code + check)
    subprocess.run([sys.executable, path], check=True, env=os.environ | {"TRITON_INTERPRET": "1"})
