"""Sums on a permuted stream, through a reshape, and with their norm in the next module."""

import contextlib
import copy
import functools
import itertools
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import NEARLY_NONE, tiny
from conftest import INTERPRETED, ON_GPU
from test_blocks import assert_alike, pair, step
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normfuse import accelerate, report, use_backend, verify
from normfuse.accelerate.recognize import formulas
from normfuse.runtime import forks
from normfuse.tools.bench.memory import SavedBytes

pytestmark = pytest.mark.usefixtures("at_any_size")
on_triton = pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)
WIDTH = 16


class Rms(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class StatisticFirst(Rms):
    """Its result has the order of the statistic's strides, and not of x's."""

    def forward(self, x):
        return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x * self.weight


class Channels(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def block(forward, norm=nn.LayerNorm):
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.fc, module.drop, module.norm = nn.Linear(WIDTH, WIDTH), nn.Dropout(1e-12), norm(WIDTH)
    module.gain = nn.Parameter(torch.ones(WIDTH))
    return module


def reason(model):
    return next(entry.reason for entry in report(model) if entry.kind == "residual")


def stored(x, order):
    """The same values, with the dimensions in this order in memory."""
    return x.permute(order).contiguous().permute([*map(order.index, range(x.ndim))])


def assert_same_strides(stock, fused, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    got, expected = step(fused, *inputs), step(stock, *inputs)
    assert_close(got, expected, rtol=2e-4, atol=2e-4)
    for pair_of_results in zip(got[:2], expected[:2], strict=True):
        ours, theirs = (
            [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1]
            for t in pair_of_results
        )
        assert ours == theirs, [x.stride() for x in inputs]


# ---- Permuted streams


def stream_first(m, x, b):
    h = x + m.drop(b)
    y = m.norm(h)
    return y, h * 2


def branch_first(m, x, b):
    h = m.gain * b + x
    y = m.norm(h)
    return y, h * 2


def after_a_linear_layer(m, x, b):
    h = x + m.fc(b) * m.gain
    y = m.norm(h)
    return y, h * 2


def reshaped(m, x, b):
    h = x + m.drop(b)
    h = h.reshape(-1, h.shape[-1])
    y = m.norm(h)
    return y, h * 2


def flattened(m, x, b):
    h = (m.fc(b) + x).flatten(0, 1)
    y = m.norm(h)
    return y, h * 2


FORWARDS = [stream_first, branch_first, after_a_linear_layer, reshaped, flattened]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, Rms])
@pytest.mark.parametrize("forward", FORWARDS)
def test_every_order_of_strides_is_fused_and_kept(forward, norm, native):
    stock, fused = pair(block(forward, norm), native.device)
    orders = [*itertools.permutations(range(3))]
    for count, pair_of_orders in enumerate(itertools.product(orders, orders[::2]), 1):
        inputs = [stored(native.randn(2, 3, WIDTH), order) for order in pair_of_orders]
        assert_same_strides(stock, fused, *inputs)
        assert len([each for each in native.calls.forwards if "residual" in each.names()]) == count


@pytest.mark.sampled(2)
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, StatisticFirst])
@pytest.mark.parametrize("forward", FORWARDS)
def test_slices_broadcasts_and_ones_keep_their_strides(forward, norm, native):
    stock, fused = pair(block(forward, norm), native.device)
    x = native.randn(2, 3, 4, WIDTH)
    last, turned = stored(x, (0, 2, 3, 1)), stored(x, (3, 1, 0, 2))
    gaps = stored(native.randn(2, 6, 4, WIDTH), (1, 0, 3, 2))[:, :3]
    for a, b in [(last, turned), (gaps, x), (x[:1], turned), (x[:, :1].expand_as(x), turned)]:
        assert_same_strides(stock, fused, a, b)
        assert_same_strides(stock, fused, b, a)
    assert_same_strides(stock, fused, last[:1], turned[:1])


def test_a_permuted_sum_is_left_where_copies_would_lose(calls):
    _, fused = pair(block(stream_first).eval())
    x = stored(torch.randn(2, 3, WIDTH), (0, 2, 1))
    with torch.no_grad():
        fused(x, x)
    assert not calls.named("add_norm") and "only in training" in reason(fused)
    fused(x[:1], x)
    assert not calls.named("add_norm") and "call contiguous()" in reason(fused)


def test_a_view_that_stock_refuses_is_refused():
    _, fused = pair(block(lambda m, x: m.norm((x + x.sin()).view(-1, WIDTH))))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        fused(stored(torch.randn(2, 3, WIDTH), (1, 0, 2)))


def test_a_view_as_another_dtype_is_no_reshape():
    forward = lambda m, x: m.norm((x + x.sin()).view(torch.float16).view(torch.float32))  # noqa: E731
    stock, fused = pair(block(forward))
    assert_close(fused(x := torch.randn(3, WIDTH)), stock(x))


def test_a_norm_of_channels_takes_a_sum_that_is_channels_last(native):
    stock, fused = pair(block(stream_first, Channels), native.device)
    x, b = native.randn(2, 2, WIDTH, 3, 5)
    assert_same_strides(stock, fused, stored(x, (0, 2, 3, 1)), b)
    assert len(native.calls.named("add_norm")) == 1 and all(e.applied for e in report(fused))
    assert_same_strides(stock, fused, x, b)
    assert len(native.calls.named("add_norm")) == 1 and "channels_last" in reason(fused)


def test_new_lengths_are_no_reason_to_probe_a_child_again(monkeypatch):
    class Sine(nn.Module):
        def forward(self, x):
            return x.sin()

    model = block(lambda m, x: m.norm(x + m.sine(x + m.fc(x))))
    model.sine, probes, real = Sine(), [], formulas.probe
    accelerate(model)(torch.randn(2, 3, WIDTH))
    monkeypatch.setattr(formulas, "probe", lambda *args: probes.append(args) or real(*args))
    model(torch.randn(2, 4, WIDTH))
    assert not probes and reason(model) == ""


# ---- Sums whose norm is in the next module


@pytest.fixture
def joined(calls, monkeypatch):
    """How many backward kernels of a plain norm have been given a `dh`."""

    def backward_for(self, needs, incoming):
        def run(*tensors):
            before, results = calls["backward"], gradients(*tensors)
            found.extend([self.backend] * (calls["backward"] - before))
            return results

        gradients = real(self, needs, incoming)
        return run if isinstance(self.operation, forks.ForkedNorm) else gradients

    found, real = [], forks.BoundCall.backward_for
    monkeypatch.setattr(forks.BoundCall, "backward_for", backward_for)
    return found


def pre_norm(m, x):
    return x + m.drop(m.fc(m.norm(x)))


def through_a_copy(m, x, between=lambda x, y: y):
    residual = x
    x = m.norm(x)
    x = between(residual, x)
    return residual + x


@pytest.mark.parametrize("rows", [3, 9000])  # with the statistics measured again, and saved
@pytest.mark.parametrize("norm", [nn.LayerNorm, Rms])
@pytest.mark.parametrize("forward", [pre_norm, through_a_copy])
def test_the_norms_backward_adds_the_residuals_gradient(forward, norm, rows, native, joined):
    stock, fused = pair(block(forward, norm), native.device)
    assert_alike(stock, fused, native.randn(rows, WIDTH, grad=True))
    assert len(joined) == native.calls["backward"] == 1
    assert "only the sum of their gradients can be fused" in reason(fused)


def test_a_norm_of_two_dimensions_and_a_gradient_with_other_strides(native, joined):
    stock, fused = pair(block(pre_norm, lambda width: nn.LayerNorm((3, width))), native.device)
    x, incoming = native.randn(2, 3, WIDTH, grad=True), stored(native.randn(2, 3, WIDTH), (2, 0, 1))
    got, expected = (torch.autograd.grad(model(x), x, incoming) for model in (fused, stock))
    assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert len(joined) == 1


def test_backward_makes_y_again_on_the_forwards_back_end(joined, calls):
    _, fused = pair(block(pre_norm))
    with use_backend("reference"):
        y = fused(torch.randn(3, WIDTH, requires_grad=True))
    y.sum().backward()
    assert fused.fc.weight.grad.any() and not (joined or calls or calls.remade)


def test_residuals_false_leaves_the_gradients_to_autograd(joined, calls):
    stock, fused = pair(block(pre_norm), residuals=False)
    assert_alike(stock, fused, torch.randn(3, WIDTH, requires_grad=True))
    assert calls["backward"] == 1 and not joined


def hooked(x, y):
    x.register_hook(lambda gradient: 3 * gradient)
    return y


def new_data(x, y):
    x.data = x.data * 2
    return y.detach()


def changed_unseen_by_autograd(x, y):
    with torch.no_grad():
        x.mul_(2)
    return y.detach()


BETWEEN = {
    "a hook": (hooked, 1),
    "another use": (lambda x, y: x * y, 1),
    "y is changed": (lambda x, y: y.relu_(), 1),
    "y is unused": (lambda x, y: y.detach(), 0),
    "x is changed": (lambda x, y: x.mul_(3).sin(), 0),
    "x is changed unseen": (changed_unseen_by_autograd, 0),
    "x is detached": (lambda x, y: x.clone() + x.detach_(), 0),
    "x has new data": (new_data, 0),
    "a number": (lambda x, y: 2.0, 0),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_the_model_does_before_the_addition(name, joined):
    between, count = BETWEEN[name]
    x, results = torch.randn(3, WIDTH, requires_grad=True), []
    for model in pair(block(through_a_copy)):
        y = model(x * 1, between)
        leaves = x, *model.norm.parameters()
        results.append((y, *torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)))
    assert_close(*results)
    assert len(joined) == count


def test_the_models_own_tensor_gets_its_whole_gradient(joined):
    x, results = torch.randn(3, WIDTH, requires_grad=True), []
    for model in pair(block(pre_norm)):
        (h := x * 1).retain_grad()
        model(h).sin().sum().backward()
        results.append(h.grad)
    assert_close(*results)
    assert joined


def test_each_result_has_a_backward_of_its_own(calls):
    def aside(x, y):
        y.sin().sum().backward()
        return y.detach()

    leaf, results = torch.randn(3, WIDTH), []
    for model in pair(block(through_a_copy)):
        model(x := leaf.clone().requires_grad_(), aside).sin().sum().backward()
        results.append((x.grad, model.norm.weight.grad))
    assert_close(*results)
    assert calls["backward"] == 1


def test_second_derivatives_and_batches_of_gradients(calls):
    x, results = torch.randn(3, WIDTH, requires_grad=True), []
    for model in pair(block(through_a_copy)):
        (first,) = torch.autograd.grad((y := model(x)).sin().sum(), x, create_graph=True)
        batch = torch.autograd.grad(y, x, torch.stack([y, -y]), True, is_grads_batched=True)
        results.append((batch, torch.autograd.grad(first.square().sum(), (x, model.norm.weight))))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert calls["forward"] == 1


def test_a_watcher_of_one_direction_alone(joined):
    stock, fused = pair(block(pre_norm))
    x = torch.randn(3, WIDTH, requires_grad=True)
    (expected,) = torch.autograd.grad(stock(x).sin().sum(), x)
    watchers = functools.partial(FlopCounterMode, display=False), contextlib.nullcontext
    for forward, backward in itertools.permutations(watchers):
        with forward():
            y = checkpoint(fused, x * 1, use_reentrant=False)
        with backward():
            y.sin().sum().backward()
        assert_close(x.grad, expected)
        x.grad = None
    assert not joined


def test_no_tensor_is_kept_longer(joined):
    x, sizes = torch.randn(64, WIDTH, requires_grad=True), []
    for residuals in (False, True):
        _, fused = pair(block(pre_norm).eval(), residuals=residuals)
        with SavedBytes(fused.parameters()) as saved:
            fused(x).sum().backward()
        sizes.append(saved.total)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        memory = weakref.ref((h := x * 1).untyped_storage())
        y = fused(h)
    del h
    assert sizes[0] == sizes[1] and memory() is None and y.grad_fn and joined


@pytest.mark.slow
def test_a_compiled_model_runs_its_own_forward(joined):
    stock, fused = pair(block(pre_norm).eval())
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert_alike(stock, compiled, torch.randn(3, WIDTH, requires_grad=True))
    assert not joined


def trained(model, tokens, autocast=False):
    model.zero_grad()
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.autocast(tokens.device.type, torch.bfloat16, autocast):
        y = model(input_ids=tokens, **more)[0]
    y.float().sin().sum().backward()
    return [y.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_trains_alike(stock, fused, tokens, autocast=False):
    got, expected = (trained(model, tokens, autocast) for model in (fused, stock))
    floor = max(each.norm() for each in expected) / 100
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours - theirs).norm() <= (0.1 if autocast else 1e-3) * theirs.norm().clamp(floor)


@pytest.mark.parametrize("way", ["plain", "reentrant", "checkpoint", "autocast", "lora"])
def test_llama(way, native, joined):
    stock = tiny("llama", use_cache=False).to(native.device)
    if way == "lora":
        targets = {"target_modules": "all-linear", "init_lora_weights": False}
        stock = peft.inject_adapter_in_model(peft.LoraConfig(**targets), stock)
    fused = accelerate(copy.deepcopy(stock))
    for model in (stock, fused) if way in ("reentrant", "checkpoint") else ():
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    assert_trains_alike(
        stock, fused, torch.randint(60, (2, 6)).to(native.device), way == "autocast"
    )
    assert len(joined) == (1 if way == "lora" else 2) and native.calls.remade  # frozen embeddings


# ---- Whole models on Triton


class Vision(nn.Module):
    """A patch embedding with no class token, then a reshape, then channels last."""

    def __init__(self):
        super().__init__()
        self.patches, self.drop = nn.Conv2d(3, WIDTH, 2, 2), nn.Dropout(NEARLY_NONE)
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), Rms(WIDTH), nn.RMSNorm(WIDTH)])
        self.fc, self.channels = nn.Linear(WIDTH, WIDTH), Channels(WIDTH)

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2)
        x = x + self.drop(self.fc(self.norms[0](x)))
        x = x + self.fc(self.norms[1](x)).tanh()
        x = x.reshape(-1, WIDTH)
        x = x + F.silu(self.norms[2](x))
        x = x.reshape(2, 2, 3, WIDTH).permute(0, 3, 1, 2)
        return self.channels(x + x.sin())


@on_triton
def test_a_vision_model_on_triton(kernels, joined):
    stock, fused = pair(Vision(), kernels.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_alike(stock, fused, image := kernels.randn(2, 3, 4, 6, grad=True))
        assert len(kernels.calls.named("add_norm")) == 3 and joined == ["triton"]
        assert not verify(fused, image).not_run


@on_triton
@pytest.mark.parametrize(("kind", "count"), [("llama", 1), ("t5", 5)])
def test_sums_that_cross_a_module_on_triton(kind, count, kernels, joined):
    layers = {"num_layers": 1, "num_decoder_layers": 1, "num_hidden_layers": 1}
    stock = tiny(kind, use_cache=False, **layers).to(kernels.device)
    tokens = torch.randint(60, (2, 6), device=kernels.device)
    assert_trains_alike(stock, accelerate(copy.deepcopy(stock)), tokens)
    assert joined == ["triton"] * count
