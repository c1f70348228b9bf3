import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normfuse import add_layer_norm, add_rms_norm
from normfuse.ops import dropout


def factors(target, p, shape=(40, 200)):
    ones = torch.ones(shape, device=target.device, requires_grad=True)
    y, h = add_rms_norm(ones, torch.zeros_like(ones), dropout_p=p, return_sum=True)
    return ones, y, h


def test_the_seed_decides_the_mask(target):
    torch.manual_seed(1)
    first, second = factors(target, 0.3)[2], factors(target, 0.3)[2]
    torch.manual_seed(1)
    assert torch.equal(factors(target, 0.3)[2], first)
    assert ((first == 0) != (second == 0)).float().mean().item() == pytest.approx(0.42, abs=0.03)


def test_backward_uses_the_forwards_mask(target):
    ones, y, h = factors(target, 0.25)
    factors(target, 0.25)
    torch.autograd.backward([y, h], [torch.zeros_like(y), torch.ones_like(h)])
    assert torch.equal(ones.grad, h)
    assert h.unique().tolist() == pytest.approx([0, 4 / 3])


@pytest.mark.parametrize("p", [0, 1])
def test_the_extremes(target, p):
    ones, y, h = factors(target, p)
    y.sum().backward()
    assert h.unique().tolist() == [1 - p]
    assert y.isfinite().all() and ones.grad.isfinite().all()


def test_no_dropout_leaves_the_generator_alone(native):
    x = native.randn(3, 16)
    draws = []
    for calls in (0, 2):
        torch.manual_seed(1)
        for _ in range(calls):
            add_layer_norm(x, x)
        draws.append(native.randn(4))
    assert torch.equal(*draws)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(native, reentrant):
    def block(x):
        return add_layer_norm(x.sin(), x, dropout_p=0.5).square()

    x, grads = native.randn(6, 64, grad=True), []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        run(x)[:, :5].sum().backward()
        grads.append(x.grad)
    assert_close(*grads, rtol=0, atol=0)
    assert native.calls["forward"] == 3


@pytest.mark.parametrize("p", [0.1, 0.5])
@pytest.mark.parametrize("seed", [(0, 0), (0, 1), (123456789, 987654321)], ids=str)
def test_the_mask_looks_independent(p, seed):
    def standardised(seed):
        seed = torch.tensor(seed, dtype=torch.int32)
        kept = dropout.factors(seed, torch.Size((1024, 1024)), p, torch.float64) > 0
        return (kept.double() - (1 - p)) / (p * (1 - p)) ** 0.5

    z = standardised(seed)
    assert abs(z.mean()) * 1024 < 4.5
    for axis in (0, 1):
        assert (z.sum(axis) / 32).std().item() == pytest.approx(1, abs=0.1)
    # Every shift at once: a million correlations, whose largest should be near 5 deviations.
    spectrum = torch.fft.rfft2(z)
    for other in (spectrum, torch.fft.rfft2(standardised((seed[0] + 1, seed[1])))):
        correlation = torch.fft.irfft2(spectrum * other.conj()).flatten() / 1024
        assert correlation[1 if other is spectrum else 0 :].abs().max() < 6.5
