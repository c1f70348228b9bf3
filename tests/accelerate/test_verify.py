"""`verify` passes right models that amplify rounding, and still finds a small error in them."""

import copy
import subprocess
import sys

import diffusion_models
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from architectures import tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

from normfuse import accelerate, verify
from normfuse.runtime.autograd import KernelFunction

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Mismatch dtype")


def plant(monkeypatch, kernel, operand, which=0, error=lambda g: 1.05 * g):
    """Spoils one gradient in each run: that of `operand`, in one of a kernel's backward calls."""
    real, seen = KernelFunction.backward, {}

    def backward(ctx, *incoming):
        gradients, operation = list(real(ctx, *incoming)), ctx.call.operation
        if operation.KERNEL == kernel and operand in operation.names():
            run, place = torch._C._current_graph_task_id(), 2 + operation.names().index(operand)
            seen[run] = seen.get(run, -1) + 1
            if seen[run] == which:
                gradients[place] = error(gradients[place])
        return tuple(gradients)

    monkeypatch.setattr(KernelFunction, "backward", staticmethod(backward))


def sideways(gradient):
    """An error of 5% in a direction of its own."""
    return gradient + 0.05 * gradient.flatten().roll(1).view(gradient.shape)


def straight_through(x, rounded):
    return x + (rounded - x).detach()


class Tf32Conv(nn.Conv2d):
    """Rounds its operands to 10 bits, as cuDNN does by default."""

    def forward(self, x):
        def tf32(t):
            bits = t.detach().contiguous().view(torch.int32)
            return straight_through(t, ((bits + 0x1000) & -0x2000).view(torch.float32))

        return self._conv_forward(tf32(x), tf32(self.weight), self.bias)


class Linear4bit(nn.Linear):
    """Computes in bfloat16 whatever it is given, as QLoRA's layers do."""

    def forward(self, x):
        step = self.weight.detach().abs().max() / 7
        weight = ((self.weight.detach() / step).round() * step).bfloat16()
        return F.linear(x.bfloat16(), weight).to(x.dtype)


class Linear8bit(nn.Linear):
    """Quantises its input too."""

    def forward(self, x):
        step = x.detach().abs().amax(-1, keepdim=True) / 127
        return super().forward(straight_through(x, (x / step).round() * step))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = (
            nn.Conv2d(8, 8, 3, padding=1),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
        )
        self.pool = nn.MaxPool2d(3, 1, 1)

    def forward(self, x):
        return F.max_pool2d(self.act(self.norm(self.conv(self.pool(x)))), 3, 1, 1)


def with_class(model, old, new):
    for module in model.modules():
        module.__class__ = new if type(module) is old else type(module)
    return model


def decoder(layers=8):
    real = torch.arange(16) >= torch.tensor([[0], [9]])
    tokens = torch.randint(3, 60, real.shape)
    model = tiny("llama", transformers.AutoModelForCausalLM, 0.0, num_hidden_layers=layers)
    labels = tokens.masked_fill(~real, -100)
    return model, {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}


def in_half(dtype):
    model, inputs = decoder()
    return model.to(dtype), inputs


def long_bert():
    """torch sums LayerNorm's gradients over these rows in bfloat16."""
    return tiny("bert", p=0.1).bfloat16(), {"input_ids": torch.randint(3, 60, (16, 64))}


def qlora():
    model, inputs = decoder()
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(with_class(model, nn.Linear, Linear4bit), config), inputs


def eight_bits():
    model, inputs = decoder()
    return with_class(model, nn.Linear, Linear8bit), inputs


def tf32_unet():
    model, inputs = diffusion_models.tiny("UNet2DModel")
    return with_class(model, nn.Conv2d, Tf32Conv), inputs


def pools():
    return nn.Sequential(*(Pooled() for _ in range(6))), {"input": torch.randn(4, 8, 48, 48)}


# Each with a kernel and an operand in whose gradient an error is planted.
NOISY = {
    "bfloat16": (lambda: in_half(torch.bfloat16), "norm", "weight"),
    "float16": (lambda: in_half(torch.float16), "rotary", "input"),
    "many rows": (long_bert, "norm", "weight"),
    "qlora": (qlora, "glu", "up"),
    "eight bits": (eight_bits, "glu", "gate"),
    "tf32": (tf32_unet, "group_norm", "weight"),
    "max-pools": (pools, "group_norm", "input"),
}


@pytest.mark.parametrize("name", NOISY)
def test_a_right_model_passes_and_one_wrong_gradient_does_not(name, monkeypatch):
    build, kernel, operand = NOISY[name]
    model, inputs = build()
    before = copy.deepcopy(model.state_dict())
    result = verify(accelerate(model), **inputs)
    assert 0 < result.output_error < 0.02 and result.gradient_error < 0.025
    for which, error in ((1, lambda g: 1.05 * g), (3, sideways)):
        with monkeypatch.context() as context:
            plant(context, kernel, operand, which, error)
            with pytest.raises(AssertionError, match=r"verify: the gradient of .* differs by"):
                verify(model, **inputs)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.hub
def test_a_real_model_as_it_loads(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["The boats lay in the mud.", "Hello"], padding=True, return_tensors="pt")
    inputs["labels"] = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert model.dtype == torch.bfloat16 and verify(model, **inputs).gradient_error < 0.03
    plant(monkeypatch, "norm", "weight", which=3)
    with pytest.raises(AssertionError, match=r"layers\.28\.post_attention_layernorm\.weight"):
        verify(model, **inputs)


def test_an_error_in_a_small_gradient(monkeypatch):
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.LayerNorm(16)).bfloat16()
    model[0].weight.data *= 300  # so that its gradient is far smaller than the others
    plant(monkeypatch, "norm", "weight", which=1)
    with pytest.raises(AssertionError, match=r"the gradient of 0\.weight differs by [45]"):
        verify(model, torch.randn(64, 16).bfloat16())


def test_a_gradient_that_was_never_written(monkeypatch):
    model, inputs = in_half(torch.bfloat16)
    plant(monkeypatch, "glu", "up", error=lambda g: g * torch.nan)
    with pytest.raises(AssertionError, match="differs by inf"):
        verify(model, **inputs)


def test_a_models_own_checkpoints_and_shared_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")

        def forward(self, x):
            for _ in range(3):
                x = checkpoint(self.layer, x, use_reentrant=False)
            return x

    assert verify(Model().bfloat16(), torch.randn(9, 2, 16).bfloat16()).gradient_error < 0.03


def test_stock_has_the_true_classes():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.seen = nn.LayerNorm(8), []

        def forward(self, x):
            self.seen.append(type(self.norm))
            return self.norm(x)

    model = accelerate(Model())
    verify(model, torch.randn(3, 8))
    assert model.seen == [nn.LayerNorm, type(model.norm)] and type(model.norm) is not nn.LayerNorm


def test_torchs_group_norm_does_not_crash_it():
    code = """if True:
        import torch, normfuse
        x = torch.randn(2, 8, 6, 6).contiguous(memory_format=torch.channels_last)
        frozen = torch.nn.Conv2d(8, 8, 1).requires_grad_(False)
        for first in (torch.nn.Identity(), frozen):
            model = torch.nn.Sequential(first, torch.nn.GroupNorm(2, 8))
            assert normfuse.verify(model, x).gradients == 2"""
    subprocess.run([sys.executable, "-c", code], check=True)
