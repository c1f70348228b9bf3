"""`act(gate) * up` in the forms that models write, and what may come between the two."""

import copy
import gc

import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import tiny
from test_blocks import assert_alike, pair
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normfuse import accelerate, report, verify
from normfuse.tools.bench.memory import SavedBytes, kept_bytes

pytestmark = pytest.mark.usefixtures("at_any_size")


class WrittenSilu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class Mlp(nn.Module):
    def __init__(self, act=nn.SiLU):
        super().__init__()
        self.gate, self.up, self.both = nn.Linear(16, 40), nn.Linear(16, 40), nn.Linear(16, 80)
        self.act, self.down = act(), nn.Linear(40, 16)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class InSteps(Mlp):
    def forward(self, x):
        gated = self.act(self.gate(x))
        linear = self.up(x)
        return self.down(linear * gated)


class Packed(Mlp):
    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(self.act(gate) * up)


class PackedBackwards(Mlp):
    def forward(self, x):
        x, gate = self.both(x).chunk(2, dim=-1)
        return self.down(x * self.curve(gate))

    def curve(self, gate):
        return F.gelu(gate)


FORMS = [Mlp, InSteps, Packed, PackedBackwards]


@pytest.fixture
def x():
    return torch.randn(3, 5, 16, requires_grad=True)


def hidden_tensors(model, x):
    with SavedBytes([x, *model.parameters()]) as saved:
        model(x)
    return saved.total / (15 * 40 * 4)


@pytest.mark.parametrize("act", [nn.SiLU, WrittenSilu, nn.GELU, lambda: nn.GELU("tanh")])
@pytest.mark.parametrize("form", FORMS)
def test_it_saves_the_two_projections_alone(form, act, x, calls):
    stock, fused = pair(form(act))
    assert_alike(stock, fused, x)
    assert calls["glu"] == 3  # forward, again for the last product, and backward
    assert hidden_tensors(fused, x) == 2 and hidden_tensors(stock, x) >= 4
    assert [(entry.kind, entry.applied) for entry in report(fused)] == [("mlp", True)]


@pytest.mark.parametrize("form", [Packed, PackedBackwards])
def test_a_packed_gradient_is_written_in_one_piece(form, native):
    stock, fused = pair(form(), native.device)
    x = torch.randn(3, 5, 16, device=native.device, requires_grad=True)
    nodes = [fused(x).grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each]
    assert not any("Split" in node.name() for node in nodes)
    assert_close(*(torch.autograd.grad(model(x).square().sum(), x) for model in (fused, stock)))


@pytest.mark.parametrize("form", [Mlp, Packed])
def test_autocast_checkpointing_watchers_and_second_derivatives(form, x, calls):
    def gradients(model):
        with torch.autocast("cpu"):
            half = checkpoint(model, x, use_reentrant=False)
        with FlopCounterMode(display=False):
            model(own := x.detach().requires_grad_()).square().sum().backward()
            first = own.grad
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return (
            half,
            *torch.autograd.grad(half.sum(), x),
            first,
            *torch.autograd.grad(slope.sum(), x),
        )

    got, expected = map(gradients, pair(form())[::-1])
    assert_close(got[:2], expected[:2], rtol=0.05, atol=0.05)
    assert_close(got[2:], expected[2:], rtol=1e-4, atol=1e-4)
    assert calls["glu"] >= 8


def test_a_half_whose_gradient_is_asked_for_gets_it(x):
    class Model(PackedBackwards):
        def curve(self, gate):
            self.seen = gate
            gate.retain_grad()
            return F.gelu(gate)

    stock, fused = pair(Model())
    assert_alike(stock, fused, x)
    assert_close(fused.seen.grad, stock.seen.grad)


@pytest.mark.parametrize("first", [False, True])
def test_with_lora_the_activation_still_fuses(first, x, calls):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["gate", "up", "down"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model)

    model = Mlp()
    twin = copy.deepcopy(model)
    assert_alike(
        adapted(model), accelerate(adapted(twin)) if first else adapted(accelerate(twin)), x
    )
    assert calls["glu"] == 3  # once more for the adapter's gradient


def test_with_a_quantised_linear_the_activation_still_fuses(x, calls):
    class Int8(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.in_features = linear.in_features
            self.register_buffer("codes", (linear.weight * 400).round().to(torch.int8))

        def forward(self, x):
            return F.linear(x, self.codes / 400)

    model = Mlp()
    model.gate, model.up, model.down = map(Int8, (model.gate, model.up, model.down))
    assert_alike(*pair(model), x)
    assert calls["glu"] == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hook_that_changes_the_waiting_gate_is_never_silent(mode, x):
    stock, fused = pair(Mlp())
    for model in (stock, fused):
        seen = []
        model.gate.register_forward_hook(lambda _, args, y, seen=seen: seen.append(y))
        model.up.register_forward_hook(lambda *_, seen=seen: seen.pop().zero_() is None or None)
    with mode():
        if mode is torch.no_grad:
            with pytest.raises(RuntimeError, match="another child's result in place"):
                fused(x)
        else:
            assert_close(fused(x), stock(x))


def test_a_hooked_activation_is_called_and_reported(x, calls):
    stock, fused = pair(Mlp())
    for model in (stock, fused):
        model.act.register_forward_hook(lambda module, args, y: y + 1)
    assert_alike(stock, fused, x)
    assert not calls["glu"] and "hook" in report(fused)[0].reason and not report(fused)[0].applied


def test_a_product_that_broadcasts_or_is_transposed_is_left_to_torch(x, calls):
    class Model(Mlp):
        def forward(self, x):
            gate = self.gate(x)
            pooled = self.act(gate.mean(1, keepdim=True)) * self.up(x)
            return pooled + (self.act(gate.transpose(0, 1)) * pooled.transpose(0, 1)).transpose(
                0, 1
            )

    assert_alike(*pair(Model()), x)
    assert not calls["glu"]


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm", None])
def test_experts(experts, calls):
    model = tiny("mixtral")
    if experts:
        model.set_experts_implementation(experts)
    assert not verify(model, input_ids=torch.randint(3, 60, (3, 9))).not_run
    assert calls["glu"] >= 4


@pytest.mark.parametrize("kind", ["llama", "qwen3", "modernbert"])
def test_no_tensor_waits_for_the_garbage_collector(kind):
    model, tokens = accelerate(tiny(kind, p=0.0)), torch.randint(3, 60, (4, 16))
    with torch.no_grad():
        size = model(tokens)[0].nbytes
        gc.disable()
        try:
            options = {} if kind == "modernbert" else {"use_cache": False}
            assert kept_bytes(lambda: model(tokens, **options)[0], tokens.device) == size
        finally:
            gc.enable()


def test_a_product_that_goes_to_a_child_with_two_arguments(calls):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8), nn.Bilinear(8, 8, 8)

        def forward(self, x):
            return self.down(F.silu(self.gate(x)) * self.up(x), x)

    assert_alike(*pair(Experts()), torch.randn(4, 8))
    assert calls["glu"] == 2
