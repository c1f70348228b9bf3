"""Rotary embeddings that are children or methods, and keep their tables."""

import functools
import gc
import pickle
import weakref

import pytest
import torch
from architectures import tiny
from conftest import INTERPRETED, ON_GPU
from test_blocks import assert_alike, pair
from test_rotary_helpers import swapped
from torch import nn
from torch.testing import assert_close
from torch.utils import checkpoint

from normfuse import report, restore, verify
from normfuse.accelerate.recognize import rotations

pytestmark = pytest.mark.usefixtures("at_any_size")


def turned(x, cos, sin):
    return x * cos[:, None] + swapped(x) * sin[:, None]


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.randn(32, 8))
        self.scale, self.start = 1.0, 0

    def forward(self, x, positions=None):
        rows = slice(self.start, (self.start or 0) + x.shape[1]) if positions is None else positions
        angles = self.angles[rows]
        return turned(x, angles.cos() * self.scale, angles.sin()).type_as(x)


class Growing(Rotary):
    """It makes its tables again when it meets a longer sequence."""

    cos = sin = ()

    def forward(self, x, positions=None):
        if (tokens := x.shape[1]) > len(self.cos):
            self.cos, self.sin = self.angles[:tokens].cos(), self.angles[:tokens].sin()
        return turned(x, self.cos[:tokens], self.sin[:tokens])


class InFloat32(Rotary):
    def forward(self, x, positions=None):
        return super().forward(x.float(), positions).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, rotary=Rotary):
        super().__init__()
        self.qk, self.rope = nn.Linear(16, 32), rotary()

    def heads(self, x):
        return self.qk(x).unflatten(-1, (2, 2, 8)).unbind(2)

    def forward(self, x, positions=None):
        q, k = self.heads(x)
        return self.rope(q, positions=positions) * self.rope(k, positions=positions).exp2()


class OneArgument(Attention):
    def forward(self, x):
        q, k = self.heads(x)
        return self.rope(q) * self.rope(k)


class Static(Attention):
    @staticmethod
    def rotate(angles, *heads):
        return tuple(turned(x, angles.cos(), angles.sin()) for x in heads)

    def forward(self, x):
        q, k = self.heads(x)
        q, k = self.rotate(self.rope.angles[: x.shape[1]], q, k)
        return q * k


class Given(Attention):
    def forward(self, x, rope):
        q, k = self.heads(x)
        return rope(q) * rope(k)


class Lending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.rope = Given(), Rotary()

    def forward(self, x):
        return self.attention(x, self.rope)


def tokens(count=5, device="cpu"):
    return torch.randn(3, count, 16, device=device, requires_grad=True)


def rows(model):
    return {e.name: e.applied or e.reason for e in report(model) if e.kind == "rotary"}


@pytest.mark.parametrize(
    "kind", [Attention, OneArgument, Static, Lending, functools.partial(Attention, InFloat32)]
)
def test_a_way_to_call_one(kind, calls):
    stock, fused = pair(kind())
    assert_alike(stock, fused, tokens())
    assert calls["rotary"] == 4 and [*rows(fused).values()] == [True]
    assert not verify(fused, tokens()).not_run


def test_new_lengths_and_positions_need_no_new_probe(calls, monkeypatch):
    stock, fused = pair(Attention())
    assert_alike(stock, fused, tokens(), torch.arange(5))
    monkeypatch.setattr(rotations, "verdict", None)
    for count in (2, 8, 32):
        assert_alike(stock, fused, tokens(count), torch.randperm(32)[:count])
    assert calls["rotary"] == 16


def test_nor_does_an_offset_that_the_module_keeps(calls, monkeypatch):
    stock, fused = pair(Attention())
    for start in (1, 2, 9, 20):
        stock.rope.start = fused.rope.start = start
        assert_alike(stock, fused, tokens())
        monkeypatch.setattr(rotations, "verdict", None)
    assert calls["rotary"] == 16


def test_a_function_that_is_made_for_each_call_is_neither_probed_nor_kept(monkeypatch):
    def closure(*tables):
        return lambda x: turned(x, *tables)

    (stock, fused), (cos, sin) = pair(Given()), (torch.randn(5, 8) for _ in range(2))
    monkeypatch.setattr(rotations, "verdict", None)
    assert_alike(stock, fused, tokens(), closure(cos, sin))
    cos = weakref.ref(cos)
    gc.collect()
    assert cos() is None


def test_the_errors_are_stocks(calls):
    stock, fused = pair(Attention())
    assert_alike(stock, fused, tokens())
    assert_alike(stock, fused, tokens(), torch.arange(5))
    with pytest.raises(RuntimeError, match="must match the size"):
        fused(tokens(33))
    with pytest.raises(IndexError, match="out of bounds"):
        fused(tokens(), torch.arange(5) + 30)
    assert calls["rotary"] == 8


def test_a_table_with_more_rows_than_the_input_broadcasts_as_in_stock(calls):
    stock, fused = pair(Attention())
    assert_alike(stock, fused, tokens(1), torch.arange(1))
    assert_alike(stock, fused, tokens(1), torch.arange(4))
    assert calls["rotary"] == 4


def _patched(rope):
    rope.forward = lambda x, positions: Rotary.forward(rope, x) * 2


# Each with the words of the report, if it ends the fusion.
CHANGES = {
    "in place": (lambda rope: rope.angles.mul_(2), ""),
    "replaced": (lambda rope: setattr(rope, "angles", rope.angles.repeat(2, 1) + 1), ""),
    "double": (nn.Module.double, ""),
    "setting": (lambda rope: setattr(rope, "scale", 0.5), ""),
    "no integer": (lambda rope: setattr(rope, "start", None), ""),
    "trained": (lambda rope: setattr(rope, "angles", nn.Parameter(rope.angles)), "gradients"),
    "hook": (lambda rope: rope.register_forward_hook(lambda *given: given[2] + 1), "hook"),
    "forward": (_patched, "hook"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_child_between_calls(name, calls):
    (stock, fused), (change, reason) = pair(Attention()), CHANGES[name]
    assert_alike(stock, fused, tokens())
    change(stock.rope), change(fused.rope)
    assert_alike(stock, fused, tokens())
    assert calls["rotary"] == (4 if reason else 8)
    assert reason in rows(fused)[""] if reason else rows(fused)[""] is True


def _saving_everything():
    policy = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE  # noqa: E731
    return checkpoint.create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize("rotary", [Rotary, Growing])
@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"context_fn": _saving_everything}],
    ids=["reentrant", "plain", "selective"],
)
def test_a_checkpoint_at_a_new_length(rotary, options, calls):
    if rotary is Growing and "context_fn" in options:
        pytest.skip("stock's recomputation would skip saved operators too")
    stock, fused = pair(Attention(rotary))
    run = functools.partial(checkpoint.checkpoint, **{"use_reentrant": False} | options)
    for x in map(tokens, (3, 6, 4)):
        calls.clear()
        run(fused, x).sum().backward()
        assert_close(x.grad, *torch.autograd.grad(stock(x).sum(), x), rtol=1e-4, atol=1e-4)
        assert calls["rotary"] >= 4


def test_a_child_with_state_is_called_and_its_own_helper_fuses(calls):
    stock, fused = pair(Attention(Growing))
    assert_alike(stock, fused, tokens())
    assert len(fused.rope.cos) == 5 and calls["rotary"] == 4
    assert rows(fused)["rope"] is True and "changes its module's attributes" in rows(fused)[""]


def test_pickled_compiled_and_restored(calls):
    (stock, fused), x = pair(Attention()), tokens()
    assert_alike(stock, fused, x)
    assert_alike(stock, pickle.loads(pickle.dumps(fused)), x)
    with torch.inference_mode():
        assert_close(fused(x), stock(x))
    assert calls["rotary"] == 10
    assert_close(torch.compile(fused, backend="eager", fullgraph=True)(x), stock(x))
    assert_alike(stock, restore(fused), x)
    assert calls["rotary"] == 10


@pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)
def test_a_child_on_triton(kernels):
    stock, fused = pair(Attention(), kernels.device)
    assert_alike(stock, fused, tokens(5, kernels.device))
    assert_alike(stock, fused, tokens(2, kernels.device), torch.arange(2, device=kernels.device))
    assert kernels.calls["rotary"] == 8


@pytest.mark.sampled(2, only="interpreted")
@pytest.mark.parametrize("kernels", [INTERPRETED, ON_GPU], indirect=True)
@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
def test_a_model_on_triton(kind, kernels):
    model = tiny(kind, p=0.0, num_hidden_layers=1, use_cache=False)
    stock, fused = pair(model, kernels.device, norms=False, residuals=False, mlp=False)
    x = kernels.randn(2, 6, 32, grad=True)
    got, expected = (each(inputs_embeds=x)[0] for each in (fused, stock))
    gradients = [torch.autograd.grad(y.cos().sum(), x) for y in (got, expected)]
    assert_close((got, gradients[0]), (expected, gradients[1]), rtol=1e-3, atol=1e-4)
    assert kernels.calls["rotary"] == 4


@pytest.mark.parametrize("native", [pytest.param("triton", marks=ON_GPU.marks)], indirect=True)
def test_a_new_length_does_not_wait_for_a_gpu(native):
    _, fused = pair(Attention(), native.device)
    calls = [(tokens(n, native.device), torch.arange(n, device=native.device)) for n in (3, 5, 7)]
    fused(*calls.pop())  # which loads the back end
    torch.cuda.set_sync_debug_mode("error")
    try:
        for call in calls:
            fused(*call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert native.calls["rotary"] == 6
