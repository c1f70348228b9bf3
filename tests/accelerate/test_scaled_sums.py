"""`residual + scale * branch` with no norm after it."""

import pytest
import torch
from architectures import NEARLY_NONE
from test_blocks import assert_alike, kinds, pair, step
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normfuse import report, verify

pytestmark = pytest.mark.usefixtures("at_any_size")


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(12))

    def forward(self, x):
        return x * self.gamma


def block(forward):
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.fc, module.gates, module.mix = nn.Linear(12, 12), nn.Linear(12, 36), nn.Conv2d(12, 12, 1)
    module.gamma, module.scale = nn.Parameter(torch.ones(12)), LayerScale()
    module.drop, module.path, module.by = nn.Dropout(NEARLY_NONE), nn.Identity(), 1.0
    return module


def gated(self, x):
    _, gate, _ = self.gates(x.mean(1)).chunk(3, -1)
    h = gate.unsqueeze(1) * self.fc(x)
    return h + x


def permuted_after(self, x):
    h = self.gamma * self.fc(x.permute(0, 2, 3, 1))
    h = h.permute(0, 3, 1, 2)
    return x + self.path(h)


def permuted_before(self, x):
    h = self.mix(x).mul(self.gamma.view(1, -1, 1, 1))
    return self.path(h) + self.path(x)


ROWS = {
    "a gate for each sample": gated,
    "the samples second": lambda m, x: x + m.fc(x) * m.gates(x[0])[:, :12],
    "a parameter": lambda m, x: x + m.gamma * m.fc(x),
    "a child": lambda m, x: x + m.path(m.scale(m.fc(x))),
    "a dropout": lambda m, x: m.drop(m.fc(x)) * m.gamma + x,
    "no linear layer": lambda m, x: x + x.sin() * m.gamma,
    "a call that is no norm": lambda m, x: m.gates(x + m.gamma * m.fc(x)),
}


def assert_same_result(stock, fused, x):
    assert_alike(stock, fused, x)
    assert_close(fused(x), stock(x), check_stride=True)


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()


def reason(model):
    (entry,) = (each for each in report(model) if each.kind == "residual")
    return "" if entry.applied else entry.reason


@pytest.mark.parametrize("name", ROWS)
def test_rows(name, calls):
    stock, fused = pair(block(ROWS[name]))
    for batch in (3, 2 if name == "the samples second" else 1):
        assert_same_result(stock, fused, torch.randn(batch, 5, 12, requires_grad=True))
    assert calls["scaled_add"] == 6 and "residual" in kinds(fused)
    assert bool(calls.named("scaled_add")[0].dtype("bias")) == (
        name not in ("a dropout", "no linear layer")
    )


@pytest.mark.parametrize("forward", [permuted_after, permuted_before])
def test_channels_last(forward, calls):
    stock, fused = pair(block(forward))
    for shape in ((3, 12, 4, 5), (1, 12, 4, 5), (3, 12, 12, 12)):
        assert_same_result(stock, fused, image(*shape))
    assert calls["scaled_add"] == 9
    fused(image(2, 12, 4, 5)).mul_(2).sum().backward()  # it may be changed in place
    calls.clear()
    for x in (image(3, 12, 1, 1), torch.randn(3, 12, 12, 12, requires_grad=True)):
        assert_same_result(stock, fused, x)
    assert not calls["scaled_add"] and reason(fused)


def test_a_factor_for_each_position_keeps_its_own_order(calls):
    stock, fused = pair(block(lambda m, x: x[0].contiguous() * m.mix(x) + x))
    assert_same_result(stock, fused, image(3, 12, 4, 5))
    assert not calls["scaled_add"] and "no row" in reason(fused)


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (lambda m, x: x + m.fc(x) * m.gates(x)[..., :1], "no row"),
        (lambda m, x: x.mT.contiguous().mT + m.gamma * m.fc(x), "not both contiguous"),
        (lambda m, x: x[:, :1] + m.gamma * m.fc(x), "last call"),
        (lambda m, x: x + m.gamma.detach() * x.detach().sin(), "needs no gradient"),
    ],
)
def test_what_is_left(forward, why, calls):
    stock, fused = pair(block(forward))
    assert_same_result(stock, fused, torch.randn(3, 5, 12, requires_grad=True))
    assert not calls["scaled_add"] and why in reason(fused)


@pytest.mark.parametrize("name", ["a gate for each sample", "a parameter"])
def test_autocast_checkpointing_watchers_and_second_derivatives(name, calls):
    def results(model):
        with torch.autocast("cpu"):
            half = step(model, x)
        with FlopCounterMode(display=False):
            checkpoint(
                model, own := x.detach().requires_grad_(), use_reentrant=False
            ).sum().backward()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return half, (own.grad, *torch.autograd.grad(slope.sum(), [x, model.fc.bias]))

    (stock, fused), x = pair(block(ROWS[name])), torch.randn(3, 5, 12, requires_grad=True)
    got, expected = results(fused), results(stock)
    assert_close(got[0], expected[0], rtol=0.05, atol=0.2)
    assert_close(got[1], expected[1], rtol=1e-4, atol=1e-4)
    assert calls["scaled_add"] >= 6 and not verify(fused, x).not_run


def test_a_frozen_scale_saves_no_branch(calls):
    stock, fused = pair(block(ROWS["no linear layer"]))
    stock.gamma.requires_grad = fused.gamma.requires_grad = False
    assert_alike(stock, fused, torch.randn(3, 5, 12, requires_grad=True))
    assert [operation.saves for operation in calls.named("scaled_add")] == [("scale",)]


def test_a_division_by_one_is_left_out():
    def divides(model):
        return "Div" in model(x).grad_fn.name()

    stock, fused = pair(block(lambda m, x: m.path(m.fc(x)) / m.by))
    x = torch.randn(3, 5, 12, requires_grad=True)
    for by in (1.0, 2.0, 1, torch.ones(())):
        stock.by = fused.by = by
        assert_same_result(stock, fused, x)
        assert divides(fused) == (torch.is_tensor(by) or by != 1)
    _, fused = pair(block(lambda m, x: m.path(x) / m.by + m.gamma * m.fc(x)))
    assert fused(x) is not x and divides(pair(block(lambda m, x: m.path(x) / m.by))[1])


def test_a_factor_that_stock_does_not_save_may_change():
    def forward(self, x):
        factor = self.gamma.clone()
        y = x + factor * x.sin()
        factor.mul_(2)
        return y

    assert_alike(*pair(block(forward)), torch.randn(2, 5, 12))


def test_a_division_by_one_still_copies_what_an_activation_saves():
    def forward(self, x):
        y = torch.nn.functional.relu(self.fc(x)) / self.by
        y += 1
        return self.gates(torch.nn.functional.gelu(self.fc(y)))

    assert_alike(*pair(block(forward)), torch.randn(2, 5, 12, requires_grad=True))
