"""Norms inside other modules: a wrapped child, a shaped weight, and calls of torch's functions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import INTERPRETED, ON_GPU
from test_blocks import assert_alike, pair
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

from normfuse import accelerate, report, verify
from normfuse.accelerate.recognize import norm_calls

pytestmark = pytest.mark.usefixtures("at_any_size")
WIDTH = 16


def module_of(forward, name="Mystery", shape=(WIDTH,), **children):
    module = type(name, (nn.Module,), {"forward": forward})()
    module.w, module.root = nn.Parameter(torch.ones(shape)), WIDTH**0.5
    for key, child in children.items():
        module.add_module(key, child)
    return module


def wrapper(forward=lambda m, x: m.inner(x) * (m.w + 1), affine=False):
    return module_of(forward, "LayerNorm", inner=nn.LayerNorm(WIDTH, elementwise_affine=affine))


def unit_rows(forward=lambda m, x: F.normalize(x, dim=-1) * m.root * m.w):
    return module_of(forward, "RMSNorm")


def rms(x, dim):
    return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + 1e-6)


class WideGroups(nn.GroupNorm):
    def forward(self, x):
        return F.group_norm(x.float(), self.num_groups, self.weight, self.bias, self.eps).to(x)


class ThroughItsBase(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x)


class GroupsThenSilu(nn.GroupNorm):
    def __init__(self, *args):
        super().__init__(*args)
        self.between, self.act = nn.Identity(), nn.SiLU(inplace=True)

    def forward(self, x):
        x = F.group_norm(x, self.num_groups, self.weight, bias=self.bias)
        return self.act(self.between(x))


class ChannelsThenRelu(nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        rows = F.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight, self.bias)
        return self.act(rows.movedim(-1, 1))


ROWS = {
    "a bare child": wrapper,
    "a child and a cast": lambda: wrapper(lambda m, x: m.inner(x.float()).to(x.dtype), True),
    "a wrapper's wrapper": lambda: module_of(lambda m, x: m.inner(x), inner=wrapper()),
    "normalize": unit_rows,
    "a shaped weight": lambda: module_of(lambda m, x: rms(x, -1) * m.w, shape=(1, 1, WIDTH)),
}
# With the operation that runs.
IMAGES = {
    "a reshaped weight": (
        lambda: module_of(lambda m, x: rms(x, 1) * m.w.reshape(1, -1, 1, 1)),
        "channel_norm",
    ),
    "normalize": (
        lambda: module_of(lambda m, x: F.normalize(x) * m.root * m.w, shape=(WIDTH, 1, 1)),
        "channel_norm",
    ),
    "a child": (
        lambda: wrapper(lambda m, x: m.inner(x.movedim(1, -1)).movedim(-1, 1), True),
        "plain_norm",
    ),
    "an activation": (lambda: ChannelsThenRelu(WIDTH), "plain_norm"),
    "wide groups": (lambda: WideGroups(4, WIDTH), "group_norm"),
    "groups by super()": (lambda: ThroughItsBase(4, WIDTH), "group_norm"),
    "groups and SiLU": (lambda: GroupsThenSilu(4, WIDTH), "group_norm"),
}


def after_a_sum(norm):
    return module_of(lambda m, x: m.norm(x + x.sin()), norm=norm)


@pytest.mark.parametrize("name", ROWS)
def test_a_norm_of_rows_alone_and_after_a_sum(name, native):
    x = native.randn(2, 5, WIDTH, grad=True)
    for model, operation in (ROWS[name](), "plain_norm"), (after_a_sum(ROWS[name]()), "add_norm"):
        native.calls.clear()
        stock, fused = pair(model, native.device)
        assert_alike(stock, fused, x)
        assert [each.NAME for each in native.calls.forwards] == [operation]
        assert all(entry.applied for entry in report(fused)) and not verify(fused, x).not_run


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", IMAGES)
def test_a_norm_of_images(name, layout, native):
    (make, operation), x = IMAGES[name], native.randn(2, WIDTH, 3, 5)
    stock, fused = pair(make(), native.device)
    assert_alike(stock, fused, x := x.contiguous(memory_format=layout).requires_grad_())
    (ran,) = native.calls.forwards
    assert ran.NAME == operation or layout == torch.channels_last
    assert fused(x).stride() == stock(x).stride() and all(e.applied for e in report(fused))
    assert "SiLU" not in name or ran.function == "silu"


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "a hook": lambda m: m.inner.register_forward_hook(lambda module, args, y: y.flip(-1)),
    "a setting": lambda m: setattr(m.inner, "eps", 0.5),
    "a forward": lambda m: setattr(m.inner, "forward", torch.tanh),
    "another child": lambda m: setattr(m, "inner", nn.RMSNorm(WIDTH)),
    "no bias": lambda m: setattr(m.inner, "bias", None),
    "a parametrisation": lambda m: parametrize.register_parametrization(
        m.inner, "weight", Doubled()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_wrapped_child_is_seen(change):
    stock, fused = pair(after_a_sum(wrapper(lambda m, x: m.inner(x), True)))
    x = torch.randn(2, 5, WIDTH, requires_grad=True)
    before = fused(x), fused.norm(x)
    for model in (stock, fused):
        CHANGES[change](model.norm)
    assert_alike(stock, fused, x)
    assert_alike(stock.norm, fused.norm, x)
    assert not torch.allclose(before[0], fused(x))


def test_a_wrapper_that_asks_what_its_child_is(calls):
    forward = lambda m, x: m.inner(x) * m.w if isinstance(m.inner, nn.LayerNorm) else m.inner(x)  # noqa: E731
    stock, fused = pair(after_a_sum(wrapper(forward)))
    assert_alike(stock, fused, torch.randn(2, 5, WIDTH))
    assert calls.named("add_norm")


def test_a_wrapper_that_may_add_a_residual_keeps_that_fusion(calls):
    def forward(m, x, residual=None):
        return m.inner(x) if residual is None else m.inner(x + residual)

    stock, fused = pair(module_of(forward, inner=nn.LayerNorm(WIDTH)))
    assert_alike(stock, fused, *torch.randn(2, 5, WIDTH).requires_grad_())
    assert calls.named("add_norm")


def test_a_norm_over_a_length_binds_few_kernels(calls, monkeypatch):
    monkeypatch.setattr(norm_calls, "_shapes", set())
    stock, fused = pair(module_of(lambda m, x: F.layer_norm(x, x.shape[-1:]).relu()))
    for length in (*range(2, 40), 2, 39):
        assert_close(fused(x := torch.randn(2, length)), stock(x))
    assert calls["forward"] == 32 + 1 and "keeps changing" in report(fused)[0].reason


def test_a_caller_may_change_the_input_of_a_childs_call(calls):
    def forward(m, x):
        x = x * 1
        x += m.child(x)
        return x

    child = module_of(lambda m, x: F.rms_norm(x, (WIDTH,), m.w).tanh())
    stock, fused = pair(module_of(forward, child=child).bfloat16())
    assert_alike(stock, fused, torch.randn(5, WIDTH).bfloat16().requires_grad_(), tolerance=0.1)
    assert calls["backward"] == 1


def test_normalize_of_zeros_and_of_tiny_rows(calls):
    stock, fused = pair(unit_rows())
    x = torch.randn(3, WIDTH) * torch.tensor([[0.0], [1e-8], [1e-18]])
    (ours, *grads), (theirs, *expected) = (
        (y := model(x.requires_grad_()), *torch.autograd.grad(y.sum(), x))
        for model in (fused, stock)
    )
    assert_close(ours, theirs, rtol=1e-5, atol=0)
    assert_close(grads, expected, rtol=1e-3, atol=0)
    assert calls["backward"] == 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.normalize(x, dim=-1, eps=1e-6) * m.root * m.w,
        lambda m, x: F.normalize(x, p=1, dim=-1) * m.root * m.w,
        lambda m, x: F.normalize(x, dim=-1) * m.w,
        lambda m, x: F.normalize(x, dim=0) * m.root * m.w,
    ],
)
def test_other_uses_of_normalize_are_declined(forward):
    (entry,) = report(accelerate(unit_rows(forward)))
    assert not entry.applied and entry.reason.startswith("it")


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.layer_norm(x + m.w, (WIDTH + 1,)).relu(),
        lambda m, x: F.layer_norm(x + m.w, WIDTH).relu(),
        lambda m, x: F.rms_norm(x + m.w, (WIDTH,), bias=m.w).relu(),
        lambda m, x: F.layer_norm(x + m.w, (WIDTH,), m.w[:3]).relu(),
        lambda m, x: F.group_norm(x, 3).relu(),
    ],
)
def test_a_bad_call_raises_as_stock_does(forward):
    errors = []
    for model in pair(module_of(forward)):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            model(torch.randn(2, 4, WIDTH))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(*(make() for make, _ in IMAGES.values()))
        self.rows = nn.ModuleList(make() for make in ROWS.values())
        self.fc = nn.Linear(WIDTH, WIDTH)

    def forward(self, image):
        x = (self.images(image) + image).flatten(2).transpose(1, 2).contiguous()
        for norm in self.rows:
            x = norm(x + self.fc(x))
        h = x + self.fc(x)
        return h + self.fc(F.rms_norm(h, (h.size(-1),)))


@pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)
def test_a_model_of_them_all_on_triton(kernels):
    stock = Mixed().to(kernels.device)
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    assert_alike(stock, accelerate(copy.deepcopy(stock)), kernels.randn(2, WIDTH, 2, 3, grad=True))
    assert len(kernels.calls.named("add_norm")) == len(ROWS) + 1
    assert len(kernels.calls.forwards) == len(ROWS) + len(IMAGES) + 1


def test_a_group_of_one_value_raises_as_in_stock():
    class Model(nn.Module):
        def forward(self, x):
            return F.group_norm(x, WIDTH)

    stock, fused = pair(Model())
    assert_alike(stock, fused, torch.randn(2, WIDTH, 3, requires_grad=True))
    with pytest.raises(ValueError, match="more than 1 value"):
        fused(torch.randn(1, WIDTH, 1))
