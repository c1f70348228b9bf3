"""A linear layer of any class saves a recipe in place of a norm's or an activation's result."""

import contextlib
import copy
import functools
import gc
import threading
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import tiny
from test_blocks import assert_alike, pair
from test_rewriting import Rms
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.pytorch_utils import Conv1D

from normfuse import accelerate, report
from normfuse.accelerate.probe.running import noise
from normfuse.runtime import recompute
from normfuse.tools.bench.memory import kept_bytes, profiled

ROWS, WIDTH = 4096, 32  # large enough for the shipped sizes
TENSOR = 4 * ROWS * WIDTH


class Int8(nn.Module):
    """It trains a scale for each of its inputs, for which it saves them."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_features, self.scales = inputs, nn.Parameter(torch.ones(inputs))
        self.register_buffer("codes", torch.randint(-9, 9, (outputs, inputs), dtype=torch.int8))

    def forward(self, x):
        return F.linear(x * self.scales, self.codes / 40)


class Layer(nn.Module):
    """Stock saves six tensors that one pass can make, and x, h and two projections."""

    def __init__(self, linear=nn.Linear, norm=Rms):
        super().__init__()
        self.first, self.second = norm(WIDTH), norm(WIDTH)
        self.q, self.k, self.gate, self.up, self.down = (linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x):
        y = self.first(x)
        h = x + (self.q(y) + self.k(y.view(-1, WIDTH)).view(x.shape))
        y = self.second(h)
        return h + self.down(F.silu(self.gate(y)) * self.up(y))


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, target_modules=["q", "k", "gate", "up", "down"], init_lora_weights=False, **options
    )
    model = peft.inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.float() if "lora" in name else parameter.data
    return model


MODELS = {
    "plain": Layer,
    "layer norm": functools.partial(Layer, norm=nn.LayerNorm),
    "Conv1D": functools.partial(Layer, Conv1D),
    "quantised": functools.partial(Layer, Int8),
    "LoRA": lambda: adapted(Layer()),
    "LoRA with dropout": lambda: adapted(Layer(), lora_dropout=1e-12),
    "DoRA": lambda: adapted(Layer(), use_dora=True),
}


@pytest.fixture
def x():
    return torch.randn(4, ROWS // 4, WIDTH, requires_grad=True)


def kept(run, x):
    """In tensors of x's size, less the result."""
    run(x)
    return kept_bytes(lambda: run(x), x.device) / x.nbytes - 1


def gradients(run, model, x, context=contextlib.nullcontext):
    torch.manual_seed(0)
    model.zero_grad()
    x = x.detach().requires_grad_()
    with context():
        y = run(x)
    y.float().square().sum().backward()
    return [x.grad, *(p.grad for p in model.parameters())]


@pytest.mark.parametrize("name", MODELS)
def test_it_keeps_the_sum_and_the_two_projections(name, x):
    stock, fused = pair(MODELS[name]())
    assert_alike(stock, fused, x)
    own = {"DoRA": 10}.get(name, 0)  # two results in each layer, for the magnitude's gradient
    assert kept(fused, x) < 3.6 + own and kept(stock, x) > 6 + own


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["plain", "LoRA", "LoRA with dropout"])
def test_no_consumer_keeps_a_cast(name, how, x):
    model = Layer().bfloat16() if how == "bfloat16" else Layer()
    model = model if name == "plain" else adapted(model, lora_dropout=0.1 * ("dropout" in name))
    x = x.detach().to(next(model.parameters()).dtype).requires_grad_()
    with torch.autocast("cpu", enabled=how == "autocast"):
        assert kept(accelerate(model), x) < (2.6 if how == "autocast" else 4)


@pytest.mark.parametrize("how", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["plain", "layer norm", "LoRA"])
def test_gradients_are_the_same_bits(name, how, x, monkeypatch):
    model = MODELS[name]() if name != "LoRA" else Layer()
    model = model.bfloat16() if how == "bfloat16" else model
    model = accelerate(adapted(model, lora_dropout=0.5) if name == "LoRA" else model)
    x = x.bfloat16() if how == "bfloat16" else x
    context = functools.partial(torch.autocast, "cpu", enabled=how == "autocast")
    got = gradients(model, model, x, context)
    monkeypatch.setattr(recompute.saving, "hooks_are_allowed", bool)  # so nothing is remembered
    assert_close(got, gradients(model, model, x, context), rtol=0, atol=0)


def keeps_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


class Offloading(torch.autograd.graph.saved_tensors_hooks):
    """To memory that torch does not count."""

    def __init__(self):
        super().__init__(lambda t: t.detach().numpy().copy(), torch.from_numpy)


@pytest.mark.parametrize(
    ("options", "context", "most"),
    [
        ({"use_reentrant": False}, contextlib.nullcontext, 0),
        ({"use_reentrant": True}, contextlib.nullcontext, 0),
        ({"use_reentrant": False, "context_fn": keeps_products}, contextlib.nullcontext, 5),
        (None, Offloading, 0),
        (None, torch.autograd.graph.save_on_cpu, 3.2),
    ],
    ids=["checkpoint", "reentrant", "selective", "offloading", "save_on_cpu"],
)
def test_other_ways_of_saving_memory_still_do(options, context, most, x, calls):
    model = accelerate(Layer())

    def run(x):
        with context():
            return model(x) if options is None else checkpoint(model, x, **options)

    assert_close(gradients(run, model, x), gradients(model, model, x), rtol=0, atol=0)
    assert kept(run, x) < most + 0.1 and calls["glu"]


def test_no_product_runs_twice_and_each_result_is_made_once_more(x, calls):
    def products(model):
        with profiled(x.device) as profiler:
            model(x).sum().backward()
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profiler.events())

    stock, fused = pair(Layer())
    assert products(fused) == products(stock)
    assert calls == {"forward": 2, "backward": 2, "glu": 3} and calls.remade == 2


@pytest.mark.parametrize("changed", ["result", "weight", "input"])
def test_a_change_in_place_is_never_silent(changed, x):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.fc = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            y = self.norm(x)
            if changed == "result":
                y.mul_(2)
            return self.fc(y)

    stock, fused = pair(Model())
    assert_alike(stock, fused, x)
    y = fused(h := x * 1)
    with torch.no_grad():
        {"weight": fused.fc.weight, "input": h, "result": x}[changed].add_(1)
    with (
        contextlib.nullcontext()
        if changed == "result"
        else pytest.raises(RuntimeError, match="inplace")
    ):
        y.sum().backward()


def test_second_derivatives_and_a_retained_graph(x):
    def run(model):
        y = model(x).square().sum()
        first = torch.autograd.grad(y, model.q.weight, retain_graph=True)
        (slope,) = torch.autograd.grad(y, model.k.weight, create_graph=True)
        return *first, *torch.autograd.grad(slope.square().sum(), [x, model.first.weight])

    for got, expected in zip(*map(run, pair(Layer())[::-1]), strict=True):
        assert (got - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_adapters_scaling_and_addition_take_no_pass(dtype, x):
    layer = adapted(Layer().to(dtype), lora_alpha=3).q
    fused, x = accelerate(copy.deepcopy(layer)), x.to(dtype)
    assert_alike(layer, fused, x, tolerance=2e-4 if dtype == torch.float32 else 0.05)
    with profiled(x.device) as profiler:
        fused(x)
    assert {"aten::mul", "aten::add"}.isdisjoint(event.name for event in profiler.events())
    assert [entry[1:3] for entry in report(fused)] == [("adapter", True)]


@pytest.mark.parametrize("kind", ["llama", "bert", "gpt2", "vit"])
def test_a_real_layers_projections_are_given_recipes(kind, at_any_size, calls):
    model = accelerate(tiny(kind, p=0.0))
    y = model(torch.randn(2, 3, 32, 32) if kind == "vit" else torch.randint(60, (2, 8)))[0]
    calls.clear()
    y.sum().backward()
    assert calls.remade == 4


# ---- What a recipe must not hide


class Binary(nn.Linear):
    def forward(self, x):
        x.data = x.data.sign()
        return F.linear(x, self.weight, self.bias)


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.data.sign_()
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy


class BinaryByFunction(nn.Linear):
    def forward(self, x):
        return F.linear(Sign.apply(x), self.weight, self.bias)


class Product(torch.autograd.Function):
    """As Megatron's does, it reads an attribute of the weight that it saved."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy @ weight, dy.flatten(0, -2).t() @ x.flatten(0, -2) * weight.factor


class WithAttribute(nn.Linear):
    def forward(self, x):
        self.weight.factor = 0.1
        return Product.apply(x, self.weight) + self.bias


class ChannelsLast(nn.Linear):
    def forward(self, x):
        x = x.view(4, 32, 32, WIDTH).to(memory_format=torch.channels_last)
        return F.conv2d(x, self.weight[..., None, None], self.bias)


class Negated(nn.Linear):
    def forward(self, x):
        x = torch.view_as_complex(x.unflatten(-1, (-1, 2))).conj().imag
        return x * self.weight[0, ::2] + self.bias[::2]


class Normed(nn.Module):
    def __init__(self, linear=nn.Linear):
        super().__init__()
        self.q, self.norm, self.up = nn.Linear(WIDTH, WIDTH), Rms(WIDTH), linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.up(self.norm(x + self.q(x)))


@pytest.mark.parametrize("late", [False, True], ids=["there from the start", "put in afterwards"])
@pytest.mark.parametrize("linear", [Binary, BinaryByFunction, WithAttribute, ChannelsLast, Negated])
def test_a_consumer_that_does_more_than_read(linear, late, x):
    stock, fused = pair(Normed() if late else Normed(linear))
    if late:
        stock.up = linear(WIDTH, WIDTH)
        fused.up = copy.deepcopy(stock.up)
    assert_alike(stock, fused, x)


@pytest.mark.parametrize("late", [False, True], ids=["adapted first", "accelerated first"])
def test_a_hook_inside_the_consumer(late, x):
    def clamp(module, args):
        args[0].data.clamp_(-0.3, 0.3)

    stock = Normed()
    fused = adapted(accelerate(copy.deepcopy(stock))) if late else None
    stock = adapted(stock)
    fused = fused or accelerate(copy.deepcopy(stock))
    for model in (stock, fused):
        model.up.lora_A["default"].register_forward_pre_hook(clamp)
    assert_alike(stock, fused, x)


def test_a_training_loop_that_changes_a_result_through_data(at_any_size):
    def run(model):
        embedded = model.embeddings(torch.arange(12).view(2, 6))
        embedded.data += noise(*embedded.shape)
        model.encoder(embedded)[0][..., 0].square().sum().backward()
        return model.encoder.layer[0].attention.self.value.weight.grad

    stock = tiny("bert", p=0.0)
    assert_close(run(accelerate(copy.deepcopy(stock))), run(stock), rtol=1e-3, atol=1e-4)


def test_a_checkpoint_that_starts_with_a_dropout(x):
    class Model(Normed):
        def forward(self, x):
            return checkpoint(self.up, self.norm(x + self.q(x)), use_reentrant=False)

    def mlp(*sizes):
        return nn.Sequential(nn.Dropout(1e-12), nn.Linear(*sizes), nn.GELU(), nn.Linear(*sizes))

    assert_alike(*pair(Model(mlp)), x)


def test_an_adapters_input_may_be_changed_after_its_dropout(x):
    class Model(Normed):
        def forward(self, x):
            h = self.q(x)
            h += self.up(h)
            return h

    assert_alike(*pair(adapted(Model(), lora_dropout=1e-12)), x)


@pytest.mark.parametrize("backward", [False, True], ids=["no backward", "on another thread"])
def test_a_checkpointed_model_is_freed(backward, x):
    model = accelerate(Normed())
    y, alive = checkpoint(model, x, use_reentrant=False), weakref.ref(model)
    if backward:
        (thread := threading.Thread(target=y.sum().backward)).start()
        thread.join()
    model = y = thread = None
    gc.collect()
    assert alive() is None


def test_a_result_does_not_hold_its_operands(x):
    class Model(Layer):
        def forward(self, x):
            return {"h": F.silu(self.gate(x)) * self.up(x)}

    model = accelerate(Model())
    assert kept(functools.partial(checkpoint, model, use_reentrant=False), x) < 0.1


def test_a_recipe_follows_the_alias_that_zero_3_hands_on(x):
    class Alias(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.detach())
        backward = staticmethod(lambda ctx, dy: dy)

    def hook(module, args, result):
        return Alias.apply(result)

    hook.__module__ = "deepspeed"
    stock, fused = pair(Normed())
    for module in (*stock.children(), *fused.children()):
        module.register_forward_hook(hook)
    assert_alike(stock, fused, x)
    assert kept(fused, x) < 1.1 and kept(stock, x) > 2
