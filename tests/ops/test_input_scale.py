"""What is particular to `input_scale` and the add adaptive norms."""

import pytest
import torch
import torch.nn.functional as F
from test_memory import SIZE, allocated
from test_same_bits import assert_equal
from torch import bfloat16 as bf16
from torch import float32 as f32
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from normfuse import add_adaptive_layer_norm, add_adaptive_rms_norm, add_layer_norm, add_rms_norm
from normfuse.distributed import sequence_parallel
from normfuse.tools.bench.memory import SavedBytes
from normfuse.tools.check.cases import Case

SHAPES = [(), (8,), (2, 1, 1), (2, 3, 1), (2, 1, 8), (3, 8), (2, 3, 8)]


def ours(branch, x, packed):
    gate, scale, shift = packed[:, None].chunk(3, -1)
    return add_adaptive_layer_norm(branch, x, scale, shift, input_scale=gate, return_sum=True)


def as_dit_writes_it(branch, x, packed):
    gate, scale, shift = packed[:, None].chunk(3, -1)
    h = x + gate * branch
    return F.layer_norm(h, h.shape[-1:]) * (1 + scale) + shift, h


@pytest.mark.parametrize(
    "dtypes", [(f32, f32, f32), (bf16, bf16, bf16), (bf16, f32, bf16), (bf16, bf16, f32)], ids=str
)
def test_dit_has_its_expressions_dtypes_and_values(native, dtypes):
    shapes = (2, 5, 64), (2, 5, 64), (2, 192)
    tensors = [native.randn(*shape, dtype=t) for shape, t in zip(shapes, dtypes, strict=True)]
    for autocast in (False, True):
        with torch.autocast(native.device.type, bf16, enabled=autocast):
            assert_close(ours(*tensors), as_dit_writes_it(*tensors), rtol=0.05, atol=0.1)
    assert native.calls["forward"] == 2


def test_a_scale_of_no_dimensions_does_not_widen(target):
    x = target.randn(2, 8, dtype=bf16)
    assert add_rms_norm(x, x, input_scale=target.tensor(2.0)).dtype == bf16
    assert add_rms_norm(x, x, input_scale=target.tensor([2.0])).dtype == f32


@pytest.mark.parametrize("learns", [False, True])
def test_nothing_is_copied_and_the_input_is_saved_only_for_the_scales_gradient(native, learns):
    branch, x = (native.randn(4, 256, 256, dtype=bf16, grad=True) for _ in range(2))
    packed, size = native.randn(4, 768, dtype=bf16, grad=learns), x.nbytes / SIZE
    with SavedBytes([packed]) as saved:
        ours(branch, x, packed)
    assert saved.total == (1 + learns) * x.nbytes + 4 * 256 * 3 * 4
    with torch.no_grad():
        for shape in ((256,), (4, 1, 1), (4, 1, 256), (256, 256)):
            scale = native.randn(*shape, dtype=bf16)
            used = allocated(lambda: add_rms_norm(branch, x, input_scale=scale), native.device)  # noqa: B023
            assert used == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_scale_of_ones_changes_no_bit_and_no_mask(kernels, shape):
    def step(**more):
        torch.manual_seed(1)
        y, h = add_layer_norm(*leaves, dropout_p=0.5, return_sum=True, **more)
        return y, h, *torch.autograd.grad((y, h), leaves[:2], (h, y))

    leaves = [kernels.randn(*each, grad=True) for each in ((2, 3, 8), (2, 3, 8), (8,))]
    assert_equal(step(input_scale=torch.ones(shape, device=kernels.device)), step())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("function", ["add_layer_norm", "add_adaptive_rms_norm"])
@pytest.mark.sampled(3)
def test_derivatives_in_float64_and_second_ones_through_the_kernels(native, function, shape):
    case = Case("", function, (2, 3, 8), scale_shape=(3, 8), input_scale_shape=shape)
    arguments, _ = case.build(native.device)

    def call(*values):
        return case.callee(**dict(zip(arguments, values, strict=True)))

    wide, seconds = [t.detach().double().requires_grad_() for t in arguments.values()], []
    assert gradcheck(call, wide, fast_mode=True) and gradgradcheck(call, wide, fast_mode=True)
    for leaves in ([*arguments.values()], wide):
        firsts = torch.autograd.grad(call(*leaves).sin().sum(), leaves, create_graph=True)
        seconds.append(torch.autograd.grad(sum(g.square().sum() for g in firsts), leaves))
    for got, expected in zip(*seconds, strict=True):
        assert (got - expected).norm() < 1e-4 * expected.norm()
    assert native.calls["forward"] == 1


@pytest.mark.parametrize("index", range(3))
def test_an_operand_as_out_in_training(target, index):
    leaves = [target.randn(3, 16, grad=True) for _ in range(3)]
    copies = [leaf * 1 for leaf in leaves]
    y = add_rms_norm(*copies[:2], input_scale=copies[2], out=copies[index])
    expected = add_rms_norm(*leaves[:2], input_scale=leaves[2])
    assert y is copies[index]
    assert_close(*((t, *torch.autograd.grad(t.sin().sum(), leaves)) for t in (y, expected)))


@pytest.mark.parametrize("shape", [(), (8,), (2, 1, 1), (2, 1, 8)], ids=str)
def test_a_jagged_input(shape):
    samples, scale = [torch.randn(2, 8), torch.randn(3, 8)], torch.randn(shape)
    x = torch.nested.nested_tensor(samples, layout=torch.jagged)
    ys = add_rms_norm(x, x, input_scale=scale).unbind()
    for y, sample, own in zip(ys, samples, scale.expand(2, 1, 8), strict=True):
        assert_close(y, F.rms_norm(sample + own * sample, (8,)))


def test_an_input_that_broadcasts_after_its_dropout(native):
    x, residual, scale = native.randn(64), native.randn(2, 3, 64), native.randn(2, 1, 64)
    h = add_rms_norm(x, residual, input_scale=scale, dropout_p=0.5, return_sum=True)[1]
    kept = h[0, 0] != residual[0, 0]
    assert_close(h, residual + scale * 2 * x * kept)


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
@pytest.mark.sampled(4)
def test_calls_large_enough_to_write_past_the_cache(kernels, dtype):
    if kernels.interpreted:
        pytest.skip("too large for the interpreter")
    shape, each = (3, (9 << 20) // (384 * dtype.itemsize), 128), (3, 1, 128)
    case = Case(
        "", "add_adaptive_layer_norm", shape, dtype, {"return_sum": True},
        without=("input_bias",), scale_shape=each, input_scale_shape=each,
    )  # fmt: skip
    assert max(case.run(kernels.device).values()) <= 1


X = torch.ones(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: add_rms_norm(X, X, input_scale=X[:, 0]),
            ValueError,
            r"input_scale has shape \(2, 8\), expected one that broadcasts to input's \(2, 3, 8\)",
        ),
        (lambda: add_rms_norm(X, X, input_scale=X[None]), ValueError, "input_scale has shape"),
        (lambda: add_rms_norm(X, X, input_scale=X[..., :2]), ValueError, "input_scale has shape"),
        (lambda: add_rms_norm(X, X, input_scale=0.5), TypeError, "input_scale is float, expected"),
        (lambda: add_adaptive_rms_norm(X, X, X[:, 0], X), ValueError, "scale has shape .* rows of"),
        (lambda: add_adaptive_rms_norm(X, X, None, X), TypeError, "scale is NoneType"),
        (lambda: sequence_parallel(add_rms_norm)(X, X, input_scale=X), ValueError, "input_scale"),
    ],
)
def test_errors_when_warm(call, error, message):
    add_rms_norm(X, X, input_scale=X), add_adaptive_rms_norm(X, X, X, X)
    with pytest.raises(error, match=message):
        call()
