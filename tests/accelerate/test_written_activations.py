"""Activations and whole gates as modules, methods and functions, known by what they compute."""

import math

import pytest
import torch
import torch.nn.functional as F
from test_blocks import assert_alike, kinds, pair
from torch import nn
from torch.testing import assert_close

from normfuse import report, verify
from normfuse.accelerate.marks import Mark
from normfuse.tools.bench.memory import SavedBytes

pytestmark = pytest.mark.usefixtures("at_any_size")
RATE = 1.702


def erf_gelu(x):
    return 0.5 * x * (torch.erf(x / math.sqrt(2)) + 1)


def quick_gelu(x):
    return torch.sigmoid(RATE * x) * x


def geglu(x):
    up, gate = x.chunk(2, dim=-1)
    return up * erf_gelu(gate)


def sliced_swiglu(x):
    half = x.shape[-1] // 2
    return F.silu(x[..., :half]) * x[..., half:]


class Mlp(nn.Module):
    def __init__(self, act, halves=1):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(16, 40 * halves), act, nn.Linear(40, 16)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class ByName(Mlp):
    def forward(self, x):
        return self.fc2(quick_gelu(self.fc1(x)))


class ByMethod(Mlp):
    mode = "tanh"

    def curve(self, x):
        return F.gelu(x, approximate=self.mode)

    def forward(self, x):
        return self.fc2(self.curve(self.fc1(x)))


class Leaf(nn.Module):
    def forward(self, x):
        gate, up = torch.split(x, 40, -1)
        return F.gelu(gate, approximate="tanh") * up


class WithAChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.SiLU()

    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return self.inner(gate.clamp(max=2)) * up.clamp(-2, 2)


class Experts(nn.Module):
    """It has no children."""

    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Parameter(torch.ones(16, 80)), nn.Parameter(torch.ones(40, 16))
        self.limit, self.rate = 1.5, 1.702

    def gated(self, h):
        gate = h[..., 0::2].clamp(max=self.limit)
        return (
            gate * (self.rate * gate).sigmoid() * (1 + h[..., 1::2].clip(-self.limit, self.limit))
        )

    def forward(self, x):
        return self.gated(x @ self.w1) @ self.w2


@pytest.fixture
def x():
    return torch.randn(3, 5, 16, requires_grad=True)


def hidden_tensors(model, x):
    with SavedBytes([x, *model.parameters()]) as saved:
        model(x)
    return saved.total / (15 * 40 * 4)


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda: Mlp(erf_gelu), "gelu"),
        (lambda: Mlp(nn.SiLU(inplace=True)), "silu"),
        (lambda: ByName(None), "quick_gelu"),
        (lambda: ByMethod(None), "gelu_tanh"),
    ],
)
def test_an_activation_takes_the_bias_and_saves_one_tensor(make, function, x, calls):
    stock, fused = pair(make())
    assert_alike(stock, fused, x)
    assert {(op.function, op.dtype("bias")) for op in calls.forwards} == {(function, x.dtype)}
    assert calls == {"activation": 3} and hidden_tensors(fused, x) < 1.1 and kinds(fused) == {"mlp"}


def test_a_change_to_what_was_probed_is_followed(x, calls, monkeypatch):
    models = [pair(make(None)) for make in (ByName, ByMethod)]
    for change in (lambda: None, lambda: monkeypatch.setitem(globals(), "RATE", 1.7)):
        change()
        calls.clear()
        assert_alike(*models[0], x, tolerance=1e-5)
        assert calls["activation"] == 3 * (RATE == 1.702)
    for mode in ("tanh", "none"):
        models[1][0].mode = models[1][1].mode = mode
        assert_alike(*models[1], x, tolerance=1e-5)
    assert [op.function for op in calls.forwards[::2]] == ["gelu_tanh", "gelu"]
    models[1][0].curve = models[1][1].curve = torch.tanh
    assert_alike(*models[1], x)
    assert calls["activation"] == 6


def test_an_input_that_is_changed_later_is_copied(x, calls):
    class Changing(Mlp):
        def forward(self, x):
            h = self.fc1(x) * 1
            y = self.fc2(erf_gelu(h))
            return y + h.mul_(2)[..., :16]

    assert_alike(*pair(Changing(None)), x)
    assert calls["activation"] == 3


@pytest.mark.parametrize(
    ("act", "kernel"),
    [(geglu, "glu"), (sliced_swiglu, "glu"), (Leaf(), "glu"), (WithAChild(), "clamped_glu")],
)
def test_a_whole_gate_saves_its_input_alone(act, kernel, x, calls):
    stock, fused = pair(Mlp(act, 2))
    assert_alike(stock, fused, x)
    assert calls == {kernel: 3} and hidden_tensors(fused, x) == 2 and kinds(fused) == {"mlp"}
    assert not verify(fused, x).not_run


def test_a_hook_inside_a_gate_runs(x, calls):
    stock, fused = pair(Mlp(WithAChild(), 2))
    fused(x)
    for model in (stock, fused):
        model.act.inner.register_forward_hook(lambda _, __, y: 2 * y)
    assert_alike(stock, fused, x)
    assert calls["clamped_glu"] == 1 and "hook" in report(fused)[0].reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gate_that_clamps_follows_its_settings(dtype, calls):
    """Whole numbers put many factors on the limit itself."""
    stock, fused = pair(Experts().to(dtype))
    x = torch.randint(-1, 2, (15, 16)).to(dtype).requires_grad_()
    fused.w1.data = stock.w1.data = torch.randint(-1, 2, (16, 80)).to(dtype)
    for limit, rate in ((2, 1.702), (3.0, 1.0), (2.1, 1.702), (2.0, -1.0)):
        for model in (stock, fused):
            model.limit, model.rate = limit, rate
        calls.clear()
        got, expected = (torch.autograd.grad(m(x).sum(), m.w1)[0] for m in (fused, stock))
        assert (got - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
        fuses = rate > 0 and (limit != 2.1 or dtype is torch.float32)
        assert calls["clamped_glu"] == 2 * fuses and report(fused)[0].applied == fuses


def far_clamp_swiglu(x):
    return (F.silu(x[..., :40]) * x[..., 40:]).clamp(max=1e3)


def one_sided_swiglu(x):
    return F.silu(x[..., :40].clamp(max=50.0)) * x[..., 40:].clamp(max=50.0)


def two_limits_swiglu(x):
    return F.silu(x[..., :40].clamp(max=50.0)) * x[..., 40:].clamp(-60.0, 60.0)


def some_rows_swiglu(x):
    return F.silu(x[:500, ..., :40]) * x[:500, ..., 40:]


def split_rows_swiglu(x):
    return sliced_swiglu(x.split(500)[0])


def late_clamp_swiglu(x):
    return F.silu(x[..., :40]).clamp(max=50.0) * x[..., 40:].clamp(-50.0, 50.0)


def detached_swiglu(x):
    return F.silu(x[..., :40]) * x[..., 40:].detach()


@pytest.mark.parametrize(
    "act",
    [
        *(far_clamp_swiglu, one_sided_swiglu, two_limits_swiglu, some_rows_swiglu),
        *(split_rows_swiglu, late_clamp_swiglu, detached_swiglu),
    ],
)
def test_look_alikes_are_called(act, x, calls):
    stock, fused = pair(Mlp(act, 2))
    assert_alike(stock, fused, x)
    assert not calls and "no kernel takes its gate" in report(fused)[0].reason


@pytest.mark.parametrize("act", [nn.GELU, nn.SiLU])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_an_mlp_of_convolutions(act, layout, calls):
    layers = nn.Conv2d(16, 40, 1), act(), nn.Dropout(1e-12), nn.Conv2d(40, 16, 1)
    stock, fused = pair(nn.Sequential(*layers))
    x = torch.randn(1, 16, 3, 5).contiguous(memory_format=layout).requires_grad_()
    assert_alike(stock, fused, x)
    assert calls == {"activation": 3} and hidden_tensors(fused, x) < 1.1
    assert_close(fused(x), stock(x), check_stride=True)


def test_a_small_images_lines_are_too_short(calls, monkeypatch):
    monkeypatch.setattr(Mark, "any_size", False)
    stock, fused = pair(nn.Sequential(nn.Conv2d(4, 64, 1), nn.SiLU(), nn.Conv2d(64, 4, 1)))
    assert_alike(stock, fused, x := torch.randn(64, 4, 7, 7, requires_grad=True))
    assert not calls and "too short" in report(fused)[0].reason
    assert_alike(stock, fused, x.contiguous(memory_format=torch.channels_last))
    assert calls == {"activation": 3}
