"""The bias-activation-dropout kernel, and the product that works its result out again."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from normfuse.ops import dropout
from normfuse.ops.declaration import KERNEL_DTYPES
from normfuse.runtime.activation import activate, activate_linear
from normfuse.tools.bench.memory import SavedBytes
from normfuse.tools.check.oracle import excess

EXACT = {
    "identity": lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
}


def with_mask(function, x, bias, p):
    """The kernel's result, and the same in float64 from the seed that it drew."""
    torch.manual_seed(1)
    factors = dropout.factors(dropout.draw_seed(x.device), x.shape, p, torch.float64)
    torch.manual_seed(1)
    leaves = [t.detach().double().requires_grad_() for t in (x, bias)]
    return activate(x, bias, function, p), EXACT[function](sum(leaves)) * factors, leaves


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("function", EXACT)
@pytest.mark.parametrize(("shape", "p"), [((3, 7, 50), 0.0), ((37, 1031), 0.25)], ids=str)
@pytest.mark.sampled(5, only="interpreted")
def test_against_float64(kernels, function, dtype, shape, p):
    x = (2 * kernels.randn(*shape, dtype=dtype)).requires_grad_()
    bias, dy = kernels.randn(shape[-1], grad=True), kernels.randn(*shape, dtype=dtype)
    y, exact, leaves = with_mask(function, x, bias, p)
    got = (y, *torch.autograd.grad(y, (x, bias), dy))
    expected = (exact, *torch.autograd.grad(exact, leaves, dy.double()))
    for ours, theirs in zip(got, expected, strict=True):
        assert excess(ours.detach(), theirs.detach(), ours.dtype, 1.25) <= 1
    assert kernels.calls["activation"] == 2


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh"])
def test_each_gelu_over_its_whole_range(kernels, function):
    z = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([-1e10, -1e4, 1e4, 1e10])])
    z = z.to(kernels.device).requires_grad_()
    y, wide = activate(z, None, function, 0.0), z.detach().double().requires_grad_()
    exact = EXACT[function](wide)
    assert_close(y.double(), exact, rtol=1e-6, atol=1e-6)  # the two GELUs differ by 5e-4
    slopes = (torch.autograd.grad(out.sum(), leaf)[0] for out, leaf in ((y, z), (exact, wide)))
    assert_close(*slopes, rtol=0, atol=2e-6, check_dtype=False)
    assert activate(kernels.tensor([float("nan")]), None, function, 0.0).isnan()


def test_gelu_keeps_its_digits_in_the_tail(kernels):
    if kernels.backend != "cpu":
        pytest.skip("a GPU's erf cancels there, as torch's does")
    z = torch.linspace(-11, -1, 2001)
    exact = z.double() * torch.special.erfc(-z.double() / 2**0.5) / 2
    assert_close(activate(z, None, "gelu", 0.0).double(), exact, rtol=1e-4, atol=0)


def test_no_rows(kernels):
    x, bias = kernels.randn(0, 8, grad=True), kernels.randn(8, grad=True)
    activate(x, bias, "gelu", 0.1).sum().backward()
    assert x.grad.shape == (0, 8) and not bias.grad.any()


def test_an_mlp_keeps_one_hidden_tensor(native):
    x, bias = native.randn(512, 64, grad=True), native.randn(64, grad=True)
    weight = native.randn(2, 64, grad=True)
    _, exact, leaves = with_mask("gelu", x, bias, 0.5)
    with SavedBytes() as kept:
        torch.manual_seed(1)
        y = activate_linear(x, bias, "gelu", 0.5, weight)
    assert x.nbytes <= kept.total < 1.01 * x.nbytes
    wide = weight.detach().double().requires_grad_()
    expected = torch.autograd.grad(F.linear(exact, wide).sin().sum(), (*leaves, wide))
    got = torch.autograd.grad(y.sin().sum(), (x, bias, weight))
    assert_close(got, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


def test_second_derivatives(native):
    x, weight = native.randn(4, 8, grad=True), native.randn(3, 8, grad=True)
    results = []
    for y in (activate_linear(x, None, "gelu", 0.0, weight), F.linear(F.gelu(x), weight)):
        first = torch.autograd.grad(y.sin().sum(), (x, weight), create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), (x, weight)))
    assert_close(*results, rtol=1e-4, atol=1e-4)
