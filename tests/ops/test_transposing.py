"""The CPU's copy of an input whose last dimension comes second in memory."""

import pytest
import torch
from torch.testing import assert_close

from normfuse import layer_norm
from normfuse.backends import cpu
from normfuse.ops.declaration import KERNEL_DTYPES


@pytest.fixture
def no_torch_copy(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda *_: pytest.fail("torch made the copy"))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 80, 16, 16), (2, 67, 301), (1, 3, 11003), (900, 13, 3)])
def test_it_moves_every_element(shape, dtype, no_torch_copy):
    x = torch.randn(shape).to(dtype).movedim(1, -1)
    y = cpu.contiguous(x)
    assert y.is_contiguous() and torch.equal(y, x)


def test_a_norm_takes_it_in_both_directions(calls, request):
    x, dy = (torch.randn(2, 40, 500).movedim(1, -1) for _ in range(2))
    dense = x.contiguous().requires_grad_()
    expected = (y := layer_norm(dense, 40)), *torch.autograd.grad(y, dense, dy.contiguous())
    request.getfixturevalue("no_torch_copy")
    got = (y := layer_norm(x.requires_grad_(), 40)), *torch.autograd.grad(y, x, dy)
    assert_close(got, expected, rtol=0, atol=0)
    assert calls == {"forward": 2, "backward": 2}
