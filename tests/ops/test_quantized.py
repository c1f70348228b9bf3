"""What is particular to `quantized`."""

import copy
import inspect
import math

import pytest
import torch
from test_memory import SIZE, allocated
from test_route import OBSERVERS, Unknown
from torch.testing import assert_close

import normfuse
from normfuse import add_rms_norm, layer_norm, quantized, rms_norm

INT8, FLOAT8 = torch.int8, torch.float8_e4m3fn
types = pytest.mark.parametrize("to", [INT8, FLOAT8], ids=str)


def of_exactly(y, to):
    """Quantises these very values: a constant row gives its bias."""
    return quantized(layer_norm, to)(torch.ones_like(y), len(y), None, y)


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        assert a.dtype == b.dtype and torch.equal(a.float(), b.float())


@types
def test_every_value_and_every_tie_rounds_as_in_torch(target, to):
    exact = torch.arange(256).to(torch.uint8).view(to).float().to(target.device)
    exact = exact[exact.abs() <= (127 if to == INT8 else 448)].sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    y = torch.cat([exact, ties * (1 - 1e-6), ties * (1 + 1e-6)])
    if target.backend != "reference":  # which divides by the peak first
        y = torch.cat([y, ties])
    q, scales = of_exactly(y, to)
    assert scales.tolist() == [1.0]
    assert_same([q], [(y if to == FLOAT8 else y.round()).to(to)])


@types
@pytest.mark.parametrize("width", [5, 40000])
def test_zeros_tiny_rows_and_rows_that_are_not_finite(target, to, width):
    limit, y = 127 if to == INT8 else 448, target.tensor([0.0] * width)
    for peak, first in ((0.0, 0), (math.nan, 0), (-math.inf, 0), (-1e-37, -limit), (3e38, limit)):
        y[0] = peak
        q, scales = of_exactly(y, to)
        assert q.float()[0] == first and not q.float()[1:].any()
        assert_close(scales, y[:1].abs() / limit, equal_nan=True, rtol=1e-4, atol=0)


@types
def test_it_allocates_its_results_alone(native, to):
    x, weight = native.randn(256, 1024, dtype=torch.bfloat16), native.randn(1024)
    used = allocated(lambda: quantized(rms_norm, to)(x, 1024, weight), native.device)
    assert used * SIZE == pytest.approx(x.numel() + 256 * 4, abs=512)
    assert native.calls["forward"] == 2


@types
def test_bits_depend_on_neither_batch_nor_threads_and_the_sum_is_the_norms(kernels, to):
    x, residual = kernels.randn(2, 9 if kernels.interpreted else 301, 200, dtype=torch.bfloat16)
    norm, before = quantized(add_rms_norm, to), torch.get_num_threads()
    whole = norm(x, residual, return_sum=True)
    assert torch.equal(whole[2], add_rms_norm(x, residual, return_sum=True)[1])
    assert_same(norm(x[5:6], residual[5:6], return_sum=True), [each[5:6] for each in whole])
    try:
        torch.set_num_threads(3)
        assert_same(norm(x, residual, return_sum=True), whole)
    finally:
        torch.set_num_threads(before)


@types
def test_out(target, to):
    x, norm = target.randn(3, 16), quantized(rms_norm, to)
    for out in torch.zeros(3, 40, dtype=to, device=target.device)[:, :32].chunk(2, -1):
        q, scales = norm(x, 16, out=out)
        assert q is out
        assert_same((q, scales), norm(x, 16))


@pytest.mark.parametrize("to", [INT8, pytest.param(FLOAT8, marks=pytest.mark.slow)], ids=str)
def test_whoever_watches(native, to):
    norm = quantized(add_rms_norm, to)

    def call(x):
        adaptive = quantized(normfuse.adaptive_layer_norm, to)
        return *norm(x, x.sin(), return_sum=True), *adaptive(x, x[:, :1], None)

    x = native.randn(2, 3, 16)
    expected = call(x)
    with OBSERVERS["flop counter"]():
        assert_same(call(x), expected)
    with torch.autocast(native.device.type, torch.bfloat16):
        assert_same(call(x), expected)
    assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(x), expected)
    traced = torch.fx.symbolic_trace(lambda x: norm(x, x.sin(), return_sum=True))
    assert_same(traced(x), expected[:3])
    assert native.calls["forward"] == 9
    with Unknown():
        assert_close([t.float() for t in call(x)], [t.float() for t in expected])
    assert [(t.shape, t.dtype) for t in call(x.to("meta"))] == [
        (t.shape, t.dtype) for t in expected
    ]


@pytest.mark.parametrize("warm", [False, True])
def test_a_gradient_is_refused_with_nothing_written(target, warm):
    x, weight, norm = target.randn(2, 8), target.randn(8, grad=True), quantized(rms_norm, INT8)
    out = torch.zeros(2, 8, dtype=INT8, device=target.device)
    with torch.no_grad():
        for _ in range(warm):
            assert norm(x, 8, weight)[0].any() and norm(x, 8, weight, out=out.clone())[0].any()
    for more in ({}, {"out": out}):
        with pytest.raises(RuntimeError, match="rms_norm: weight requires a gradient, which a qu"):
            norm(x, 8, weight, **more)
    assert not out.any()


def test_a_refused_call_draws_no_seed():
    x, norm = torch.ones(2, 8), quantized(add_rms_norm, INT8)
    norm(x, x, dropout_p=0.5)
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="residual requires a gradient"):
        norm(x, x.clone().requires_grad_(), dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), state)


X = torch.ones(2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantized(rms_norm, torch.uint8), TypeError, "expected one of int8, float8_e4m3"),
        (lambda: quantized(rms_norm, None), TypeError, "dtype is None"),
        (lambda: quantized(normfuse.group_norm, INT8), TypeError, "one of normfuse.layer_norm"),
        (lambda: rms_norm(X, 8, out_dtype=INT8), TypeError, "out_dtype is torch.int8"),
        (lambda: quantized(rms_norm, INT8)(X, 8, out_dtype=INT8), TypeError, "expected None"),
        (lambda: quantized(rms_norm, INT8)(X, 8, out=X), TypeError, "out has dtype torch.float32"),
        (lambda: quantized(rms_norm, INT8)(X + 0j, 8), TypeError, "expected a real one"),
        (
            lambda: quantized(normfuse.gated_rms_norm, INT8)(X, X, group_size=4),
            ValueError,
            "group_size is 4, expected whole rows",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: normfuse.quantized(normfuse.rms_norm, torch.int8),
        lambda: normfuse.distributed.sequence_parallel(normfuse.rms_norm),
        lambda: normfuse.distributed.width_sharded(normfuse.rms_norm),
    ],
    ids=["quantized", "sequence_parallel", "width_sharded"],
)
def test_a_module_that_holds_a_wrapped_norm_saves(wrap, tmp_path):
    module, x = torch.nn.Module(), torch.randn(3, 8)
    module.norm = wrap()
    torch.save(module, tmp_path / "module.pt")
    for twin in (torch.load(tmp_path / "module.pt", weights_only=False), copy.deepcopy(module)):
        torch.testing.assert_close(twin.norm(x, 8), module.norm(x, 8), rtol=0, atol=0)
        assert inspect.signature(twin.norm) == inspect.signature(normfuse.rms_norm)
