"""Inputs on which other libraries have gone wrong, each with its right value."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from normfuse import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from normfuse.ops import dropout
from normfuse.ops.declaration import KERNEL_DTYPES

HALVES = [torch.bfloat16, torch.float16]


def test_sums_are_not_kept_in_half_precision(target):
    x = target.randn(4096, 16, dtype=torch.bfloat16)
    bias = target.randn(16, grad=True)
    layer_norm(x, 16, None, bias).sum().backward()
    assert bias.grad.tolist() == [4096] * 16


def test_float16_near_its_limit(target):
    x = target.tensor([60000, -60000] * 8, torch.float16, grad=True)
    assert layer_norm(x, 16).tolist() == rms_norm(x, 16).tolist() == [1, -1] * 8
    y = add_layer_norm(x, x)  # the sum does not fit float16
    y.backward(target.randn(16, dtype=torch.float16))
    assert y.tolist() == [1, -1] * 8
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_float16_zeros_have_zero_gradients(target, norm):
    x = target.tensor([[0] * 16] * 2, torch.float16, grad=True)
    weight = target.tensor([1] * 16, torch.float16, grad=True)
    norm(x, 16, weight, eps=1e-12).backward(torch.zeros_like(x))
    assert x.grad.count_nonzero() == weight.grad.count_nonzero() == 0


def test_cancellation(target):
    y = layer_norm(target.tensor([40000, 40001, 40002, 40003]), 4)
    assert y.tolist() == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416], abs=1e-4)


def test_one_large_element(target):
    x, weight, bias = (target.tensor([value], grad=True) for value in (1e6, 2, 3))
    y = layer_norm(x, 1, weight, bias)
    y.backward(target.tensor([0.7]))
    assert (y.item(), weight.grad.item(), x.grad.item()) == (3, 0, 0)


@pytest.mark.parametrize("width", [3, 41, 833, 4096, 70001])
def test_a_constant_row_gives_exactly_the_bias(target, width):
    x = target.tensor([0.0, 1e-9, 0.1, -7.3, 12345.678, 3.3e9, 1e15])[:, None].repeat(1, width)
    weight, bias = target.randn(width), target.randn(width)
    assert torch.equal(layer_norm(x, width, weight, bias), bias.expand_as(x))


@pytest.mark.parametrize("width", [768, 1 << 20])
def test_long_sums_of_equal_terms(target, width):
    x = target.tensor([1.1, -1.1]).repeat(width // 2)
    for norm in (layer_norm, rms_norm):
        assert_close(norm(x, width, eps=0.0), x.sign(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("width", [24, 40000])
@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_overflow_and_nan_stay_in_their_rows(target, norm, width):
    x = target.randn(5, width)
    clean = norm(x, width)
    x[1] *= 1e25
    x[2, 3], x[3, -1] = math.nan, math.inf
    y = norm(x, width)
    assert y[1:4].isnan().all()
    assert torch.equal(y[::4], clean[::4])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7F800001])
def test_no_nan_payload_is_rounded_away(target, dtype, bits):
    nan = torch.full((40,), bits, dtype=torch.int32, device=target.device).view(torch.float32)
    x = target.randn(2, 40, dtype=dtype)
    assert layer_norm(x, 40, nan).isnan().all()
    assert layer_norm(x, 40, None, nan).isnan().all()
    assert add_rms_norm(x, x, input_bias=nan, return_sum=True)[1].isnan().all()
    assert add_rms_norm(x, nan.expand(2, 40), return_sum=True, sum_dtype=dtype)[1].isnan().all()


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_of_every_bit_pattern(target, dtype):
    def through(values, to):
        return add_rms_norm(values, torch.zeros_like(values), return_sum=True, sum_dtype=to)[1]

    def assert_same(got, want):
        assert_close(got, want, rtol=0, atol=0, equal_nan=True)

    if target.interpreted and dtype == torch.bfloat16:
        pytest.skip("the interpreter does not widen bfloat16's subnormals exactly")
    every = torch.arange(-32768, 32768, device=target.device).short().view(dtype).view(64, 1024)
    assert_same(through(every, torch.float32), every.float())
    assert_same(through(every, dtype), every)
    following = (every.view(torch.int16) + 1).view(dtype)
    ties = (every.double() / 2 + following.double() / 2).float()
    for values in (ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), ties * 3):
        assert_same(through(values, dtype), values.to(dtype))
    shuffled = every.flatten()[torch.randperm(65536)].view_as(every)
    assert_same(add_rms_norm(every, shuffled, return_sum=True)[1], every + shuffled)


@pytest.mark.parametrize("with_residual", [False, True])
def test_each_rounding_order_is_honoured(target, with_residual):
    x, residual = (target.randn(16, 512, dtype=torch.bfloat16) for _ in range(2))
    weight = (1 + target.randn(512) / 10).bfloat16()
    n = F.rms_norm((x + residual if with_residual else x).double(), (512,), eps=1e-6)
    orders = {True: n.bfloat16() * weight, False: (n * weight).bfloat16()}
    assert (orders[True] != orders[False]).float().mean() > 0.2
    for llama, expected in orders.items():
        if with_residual:
            y, _ = add_rms_norm(
                x, residual, weight, 1e-6, return_sum=True, round_before_weight=llama
            )
        else:
            y = rms_norm(x, 512, weight, 1e-6, round_before_weight=llama)
        assert (y != expected).float().mean() < 1e-3


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_default_eps_is_float32s(target, dtype):
    x = target.tensor([2**-12] * 8, dtype)
    assert rms_norm(x, 8).tolist() == pytest.approx([3**-0.5] * 8, rel=5e-3)


@pytest.mark.parametrize(
    "wanted", [w for w in itertools.product([0, 1], repeat=5) if any(w)], ids=str
)
@pytest.mark.sampled(3, only="interpreted")
def test_every_subset_of_gradients(target, wanted):
    tensors = [target.randn(*shape) for shape in [(5, 24)] * 2 + [(24,)] * 3]
    tensors[3][2] = 0  # a zero in the weight
    dy, dh = target.randn(5, 24), target.randn(5, 24)
    ours = [t.clone().requires_grad_(bool(w)) for t, w in zip(tensors, wanted, strict=True)]
    x, residual, input_bias, weight, bias = ours
    y, h = add_layer_norm(x, residual, weight, bias, input_bias=input_bias, return_sum=True)
    ((y * dy).sum() + (h * dh).sum()).backward()

    x, residual, input_bias, weight, bias = exact = [t.double().requires_grad_() for t in tensors]
    h = x + input_bias + residual
    ((F.layer_norm(h, (24,), weight, bias) * dy).sum() + (h * dh).sum()).backward()
    for got, want, needed in zip(ours, exact, wanted, strict=True):
        assert_close(got.grad, want.grad.float() if needed else None)


def test_a_saved_n_bounds_the_error_by_the_terms_that_cancel(kernels):
    """Dropout leaves most of these rows one value, whose gradient then mostly cancels."""
    x = (kernels.randn(256, 8) + 30).bfloat16().requires_grad_()
    residual, dy = (kernels.randn(256, 8, dtype=torch.bfloat16) for _ in range(2))
    torch.manual_seed(1)
    factors = dropout.factors(dropout.draw_seed(x.device), x.shape, 0.9, torch.float64)
    torch.manual_seed(1)
    (got,) = torch.autograd.grad(add_layer_norm(x, residual, dropout_p=0.9), x, dy)
    wide = x.detach().double().requires_grad_()
    h = wide * factors + residual
    (exact,) = torch.autograd.grad(F.layer_norm(h, (8,)), wide, dy.double())
    terms = factors * dy / h.std(-1, correction=0, keepdim=True)
    rounding = (terms.bfloat16() - terms).norm()
    assert terms.norm() > 1.5 * exact.norm() and (got - exact).norm() <= 2 * rounding


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wide_sum_with_a_large_mean_that_overwrites_its_input(kernels, dtype):
    x, residual = (kernels.randn(3, 2051, dtype=dtype) + mean for mean in (0, 40))
    expected = x + residual
    y, h = add_layer_norm(x, residual, return_sum=True, out=x)
    assert_close(h, expected)
    assert_close(y, F.layer_norm(h.double(), (2051,)).to(dtype))
