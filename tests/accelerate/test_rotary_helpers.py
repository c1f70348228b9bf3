"""Rotary helpers are recognised by what they compute, and those that only look alike are not."""

import sys
import types

import pytest
import torch
from architectures import tiny
from test_blocks import assert_alike, pair
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

from normfuse import accelerate, report, verify

pytestmark = pytest.mark.usefixtures("at_any_size")

SCALE, SHIFT = 1, 0


def swapped(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def whole(q, k, cos, sin):
    cos, sin, k = cos[:, None], sin[:, None], k + SHIFT if SHIFT else k
    return q * cos + swapped(q) * sin, SCALE * k * cos + swapped(k) * sin


def in_pairs(q, k, cos, sin):
    def turned(x):
        other = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return (x.float() * cos.unsqueeze(1) + other.float() * sin.unsqueeze(1)).to(x.dtype)

    return turned(q), turned(k)


def slightly_shifted(q, k, cos, sin):
    q, k = whole(q, k, cos, sin)
    return q + 0.001, k


def only_small_values(q, k, cos, sin):
    return whole(q.clamp(-50, 50), k, cos, sin)


def only_the_first_tokens(q, k, cos, sin):
    q = torch.cat([q[:, :, :8], q[:, :, 8:] * 0], 2)
    return whole(q, k, cos, sin)


def stops_the_gradient(q, k, cos, sin):
    return whole(q, k.detach(), cos, sin)


def mixed(q, k, cos, sin):
    return whole(q + k * 0.001, k, cos, sin)


def with_a_positional_alpha(q, k, cos, sin):
    cos, sin = cos[:, None], sin[:, None]
    return tuple(torch.add(x * cos, 2, swapped(x) * sin) for x in (q, k))


def with_an_attribute(q, k, cos, sin):
    return whole(q, k, cos * getattr(with_an_attribute, "scale", 1), sin)


with_an_attribute.scale = 2


def scaled(q, k, cos, sin):
    return whole(q, k, cos * 1.001, sin)


def by_the_length(q, k, cos, sin):
    return whole(q, k, cos, sin) if q.shape[2] < 9 else whole(q, k, sin, cos)


def exchanged(q, k, cos, sin):
    return whole(q, k, cos, sin)[::-1]


@torch.autocast("cpu", enabled=False)
def without_autocast(q, k, cos, sin):
    assert cos.shape == sin.shape == (1, q.size(2), q.size(3)), f"{cos.shape}"
    return whole(q, k, cos, sin)


def rounded(q, k, cos, sin):
    return whole(q.bfloat16().float(), k, cos, sin)


def helper(q, k, cos, sin):
    return whole(q, k, cos, sin)


class Attention(nn.Module):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.q_norm, self.k_norm = norm(8), norm(8)

    def forward(self, x, cos, sin):
        shape = (*x.shape[:2], 2, 8)
        q = self.q_norm(self.q(x).view(shape)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(shape)).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        q, k = helper(q, k, cos, sin)
        self.strides = q.stride(), k.stride(), q.dtype
        return q * v + 2 * k


@pytest.fixture
def inputs():
    return torch.randn(3, 10, 16, requires_grad=True), *torch.randn(2, 1, 10, 8)


def use(monkeypatch, function):
    monkeypatch.setattr(sys.modules[__name__], "helper", function)


@pytest.mark.parametrize("norm", [nn.Identity, nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("function", [whole, in_pairs])
def test_a_helper_and_the_norm_before_it_are_one_kernel(function, norm, inputs, monkeypatch, calls):
    use(monkeypatch, function)
    stock, fused = pair(Attention(norm))
    assert_alike(stock, fused, *inputs)
    assert fused.strides == stock.strides
    assert calls["rotary"] == 4 and not calls["forward"]
    with torch.autocast("cpu"):
        assert_close(fused(*inputs), stock(*inputs), rtol=0.05, atol=0.1)
    assert fused.strides == stock.strides and calls["rotary"] == 6


@pytest.mark.parametrize(
    "function",
    [
        slightly_shifted,
        only_small_values,
        only_the_first_tokens,
        stops_the_gradient,
        mixed,
        rounded,
        pytest.param(with_a_positional_alpha, marks=pytest.mark.filterwarnings("ignore:This over")),
        with_an_attribute,
    ],
)
def test_what_only_looks_like_one_is_called(function, inputs, monkeypatch, calls):
    stock, fused = pair(Attention(nn.RMSNorm))
    use(monkeypatch, function)  # after `accelerate` has seen a real one
    assert_alike(stock, fused, *inputs)
    assert not calls["rotary"] and calls["forward"] == 2


@pytest.mark.parametrize("function", [scaled, by_the_length, exchanged, without_autocast])
def test_a_helper_with_code_of_its_own_at_each_length(function, monkeypatch, calls):
    use(monkeypatch, function)
    stock, fused = pair(Attention(nn.RMSNorm))
    for tokens in (10, 8, 2, 12):
        x = torch.randn(3, tokens, 16, requires_grad=True)
        assert_alike(stock, fused, x, *torch.randn(2, 1, tokens, 8))
    assert calls["rotary"] == 16


def test_a_call_that_fails_does_not_keep_later_ones_from_fusing(inputs, monkeypatch, calls):
    def checked(q, k, cos, sin):
        if cos.shape[1] != q.shape[2]:
            raise ValueError(f"tables of {cos.shape}")
        return whole(q, k, cos, sin)

    use(monkeypatch, checked)
    (stock, fused), (x, cos, sin) = pair(Attention()), inputs
    with pytest.raises(ValueError, match="1, 9, 8"):
        fused(x, cos[:, :9], sin[:, :9])
    assert_alike(stock, fused, *inputs)
    assert calls["rotary"] == 4


def test_half_width_tables_of_another_half_type_than_autocasts(inputs, monkeypatch, calls):
    def halves(q, k, cos, sin):
        cos, sin, pairs = cos[..., :4], sin[..., :4], (x.float().chunk(2, -1) for x in (q, k))
        return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in pairs)

    use(monkeypatch, halves)
    (stock, fused), (x, cos, sin) = pair(Attention()), inputs
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fused(x, cos.half(), sin.half()), stock(x, cos.half(), sin.half()))
    assert calls["rotary"] == 2


@torch.autocast("cpu", enabled=False)
def joins_its_tables(q, k, cos, sin):
    return whole(q, k, *(torch.cat([t[..., :4].half()] * 2, -1) for t in (cos, sin)))


def joins_its_parts(q, k, cos, sin):
    turned = whole(q[..., 4:].float(), k[..., 4:].float(), cos[..., :4], sin[..., :4])
    return tuple(torch.cat([x[..., :4].float(), y], -1).half() for x, y in zip((q, k), turned))  # noqa: B905


@pytest.mark.parametrize("function", [joins_its_tables, joins_its_parts])
def test_what_autocast_would_refuse_to_join(function, inputs, monkeypatch):
    use(monkeypatch, function)
    stock, fused = pair(Attention())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fused(*inputs), stock(*inputs), rtol=0.05, atol=0.1)


def test_one_tensor_for_both(inputs, monkeypatch):
    class Model(Attention):
        def forward(self, q, k, cos, sin):
            return helper(q, k, cos, sin)

    def once(q, k, cos, sin):
        return whole(q, k, cos, sin)[:1] * 2 if k is q else whole(q, k, sin, cos)

    use(monkeypatch, once)
    (stock, fused), (q, k) = pair(Model()), torch.randn(2, 3, 2, 10, 8)
    for other in (k, q):
        assert_close(fused(q, other, *inputs[1:]), stock(q, other, *inputs[1:]))


def rotate_at(x, angles, positions):
    angles = angles[positions].unsqueeze(1)
    return angles.cos() * x + angles.sin() * swapped(x)


def test_positions_that_give_the_result_their_strides(calls):
    class Model(Attention):
        def forward(self, x, angles, positions):
            return rotate_at(x, angles, positions)

    given = torch.randn(3, 5, 2, 8).transpose(1, 2), torch.randn(9, 8)
    (stock, fused), rows = pair(Model()), torch.randint(9, (3, 7))
    for positions in (rows[:, :5], rows[0, :5].expand(3, 5), torch.randint(9, (5, 3)).T):
        assert_close(fused(*given, positions), stock(*given, positions), check_stride=True)
    assert calls["rotary"] == 2


def test_a_verdict_follows_the_globals_that_the_helper_reads(inputs, monkeypatch, calls):
    stock, fused = pair(Attention())
    assert_alike(stock, fused, *inputs)
    monkeypatch.setattr(sys.modules[__name__], "SHIFT", 2)
    assert_alike(stock, fused, *inputs)
    assert calls["rotary"] == 4


def test_a_hooked_norm_is_called_and_the_rest_is_fused(inputs, calls):
    stock, fused = pair(Attention(nn.RMSNorm))
    for model in (stock, fused):
        model.k_norm.register_forward_hook(lambda module, args, y: y + 1)
    assert_alike(stock, fused, *inputs)
    assert calls["rotary"] == 4 and calls["forward"] == 1


def test_tables_that_train_and_tables_that_do_not_fit(inputs, calls):
    (stock, fused), (x, cos, sin) = pair(Attention()), inputs
    cos = cos.clone().requires_grad_()
    assert_close(*(torch.autograd.grad(m(x, cos, sin).square().sum(), cos) for m in (fused, stock)))
    with pytest.raises(RuntimeError, match="must match the size"):
        fused(x, cos.detach()[:, :9], sin[:, :9])
    assert not calls["rotary"]


# Partial, in pairs, with tables of half the width, turning the other way, one at a time, complex.
@pytest.mark.parametrize(
    "kind", "phi3 gpt_neox glm4 gpt_oss nanochat gptj cohere llama4_text".split()
)
def test_transformers_helpers(kind, calls):
    model = accelerate(tiny(kind, p=0.0), norms=False, residuals=False, mlp=False)
    assert sum(entry.applied for entry in report(model) if entry.kind == "rotary") == 2
    assert not verify(model, input_ids=torch.randint(3, 60, (3, 9))).not_run
    assert calls["rotary"] == 8


def test_a_helper_that_was_given_a_kernel_or_patched_is_called(monkeypatch, calls):
    model, tokens, ran = accelerate(tiny("llama", p=0.0)), torch.randint(3, 60, (3, 9)), []

    def other(q, k, cos, sin):
        ran.append(1)
        return q, k

    for each in vars(model.layers[0].self_attn)["_kernel_funcs"].values():
        each.forward = types.MethodType(lambda self, *args: other(*args), each)
    model(tokens)
    assert len(ran) == 1 and calls["rotary"] == 2
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", other)
    model(tokens)
    assert len(ran) == 3 and calls["rotary"] == 2


def test_columns_that_are_not_innermost_keep_stocks_strides(inputs):
    class Model(Attention):
        def forward(self, q, cos, sin):
            return whole(q, q, cos, sin)[0]

    q = torch.randn(3, 2, 8, 10).mT
    stock, fused = pair(Model())
    assert_close(fused(q, *inputs[1:]), stock(q, *inputs[1:]), check_stride=True)
