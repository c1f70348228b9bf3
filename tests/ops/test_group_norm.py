"""What is particular to `group_norm` and `GroupNorm`."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from test_memory import SIZE, allocated
from test_same_bits import assert_equal
from torch import nn
from torch.testing import assert_close

from normfuse import GroupNorm, group_norm
from normfuse.tools.bench.memory import SavedBytes
from normfuse.tools.check.cases import LAYOUTS, Case

layouts = pytest.mark.parametrize("layout", ["dense", "channels_last"])
last = LAYOUTS["channels_last"]


def step(x, weight, bias, dy, groups=2):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y = group_norm(leaves[0], groups, *leaves[1:], activation="silu")
    return y, *torch.autograd.grad(y, leaves, dy)


STRIDES = {
    "2d": lambda randn: last(randn(2, 4, 3, 5)),
    "3d": lambda randn: last(randn(2, 4, 3, 2, 5)),
    "one column": lambda randn: last(randn(2, 4, 3, 1)),
    "one position": lambda randn: randn(2, 1, 1, 4).movedim(-1, 1),
    "some channels": lambda randn: last(randn(2, 8, 3, 5))[:, :4],
    "some rows": lambda randn: last(randn(2, 4, 6, 5))[:, :, ::2],
    "turned": lambda randn: last(randn(2, 4, 3, 5)).mT,
    "from tokens": lambda randn: randn(1, 15, 4).mT.reshape(1, 4, 3, 5),
    "expanded": lambda randn: randn(2, 1, 3, 5).expand(2, 4, 3, 5),
    "a matrix": lambda randn: randn(4, 3).T,
}


@pytest.mark.parametrize("name", STRIDES)
def test_the_strides_are_those_of_torch_on_the_cpu(target, name):
    x = STRIDES[name](target.randn)
    expected = F.group_norm(
        torch.ones(x.untyped_storage().size()).as_strided(x.shape, x.stride()), 2
    )
    for _ in ("cold", "warm"):
        y = group_norm(x, 2)
        assert_close(y, F.group_norm(x, 2), rtol=1e-3, atol=1e-3)
        # The reference may give a dimension of one index another stride, which means nothing.
        assert y.stride() == expected.stride() or (target.backend, name) == (
            "reference",
            "one position",
        )


@layouts
@pytest.mark.parametrize("positions", [(1024,), (32, 32), (4, 16, 16), (2, 2, 16, 16)], ids=str)
def test_nothing_is_copied_and_little_is_saved(native, layout, positions):
    x = LAYOUTS[layout](native.randn(2, 64, *positions, dtype=torch.bfloat16)).requires_grad_()
    module, size = GroupNorm(8, 64, activation="silu").to(native.device), x.nbytes / SIZE
    with SavedBytes([x, *module.parameters()]) as saved:
        y = module(x)
    assert saved.total == 2 * 8 * 3 * 4 and y.dtype == x.dtype
    assert y.stride() == torch.autograd.grad(y, x, y)[0].stride() == x.stride()
    both = allocated(lambda: torch.autograd.grad(module(x), x, x), native.device)
    assert both == pytest.approx(2 * size, rel=0.05) and native.calls["group_norm"] == 6


@layouts
@pytest.mark.parametrize("shape", [(3, 4, 190, 191), (3, 160, 9, 31), (3, 6, 5)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.sampled(5, only="interpreted")
def test_bits_depend_on_neither_batch_nor_threads(kernels, layout, shape, dtype):
    if kernels.interpreted:
        shape = (*shape[:2], *(min(size, 9) for size in shape[2:]))
    x, dy = (LAYOUTS[layout](kernels.randn(*shape, dtype=dtype)) for _ in range(2))
    x[::2, 0] += 50  # groups that need the second look at their mean
    weight, bias = kernels.randn(2, shape[1])
    whole, before = step(x, weight, bias, dy), torch.get_num_threads()
    try:
        for threads in (1, 3, 7) if kernels.backend == "cpu" else (1,):
            torch.set_num_threads(threads)
            assert_equal(step(x, weight, bias, dy), whole)
            assert_equal(step(x[1:2], weight, bias, dy[1:2])[:2], [t[1:2] for t in whole[:2]])
    finally:
        torch.set_num_threads(before)
    with torch.no_grad():
        assert torch.equal(group_norm(x, 2, weight, bias, activation="silu"), whole[0])
    assert kernels.calls["group_norm"] >= 7


@layouts
@pytest.mark.sampled(3)
def test_one_huge_group(native, layout):
    """It is large enough to be written past the cache, too."""
    case = Case("", "group_norm", (1, 4, 1024, 800), options={"num_groups": 1}, layout=layout)
    assert max(case.run(native.device).values()) <= 1 and native.calls["group_norm"] == 2


@layouts
def test_a_step_between_pieces_and_an_outlier_in_a_corner(kernels, layout):
    x = kernels.randn(2, 2, 40000 if not kernels.interpreted else 3000) + 1e4
    x[0, :, 128:] += 30
    x[1, :, 0] = 1e6
    y, exact = group_norm(LAYOUTS[layout](x), 1), F.group_norm(x.double(), 1)
    assert ((y - exact).norm(dim=(1, 2)) < 1e-6 * exact.norm(dim=(1, 2))).all()


@layouts
def test_constant_groups_overflow_and_nan(target, layout):
    x, bias = target.randn(1, 12, 1500), target.randn(12)
    x[0, :3], x[0, 3, 7], x[0, 8, -1] = 1234.567, 1e30, math.nan
    y = group_norm(LAYOUTS[layout](x), 4, None, bias)[0]
    assert torch.equal(y[:3], bias[:3, None].expand(3, 1500))
    assert y[3:9].isnan().all() and y[9:].isfinite().all()


def test_silu_and_its_slope_far_out(kernels):
    z = torch.cat([torch.linspace(-20, 20, 161), torch.tensor([-1e30, -1e4, -88, 88, 1e4, 1e30])])
    z, exact = (t.requires_grad_() for t in (z.to(kernels.device, copy=True), z.double()))
    # A constant group gives its bias to the activation.
    y = group_norm(torch.ones_like(z)[None], 1, None, z, activation="silu")[0]
    for got, expected in (
        (y, F.silu(exact)),
        (*torch.autograd.grad(y.sum(), z), *torch.autograd.grad(F.silu(exact).sum(), exact)),
    ):
        assert_close(got.double().cpu(), expected, rtol=4e-7, atol=1e-7)


def test_groups_of_one_value_and_no_channels(target):
    x, weight = target.randn(3, 4, grad=True), target.randn(4)
    y = group_norm(x, 4, weight)
    assert not y.any() and not torch.autograd.grad(y, x, x)[0].any()
    if target.backend == "reference":
        assert group_norm(target.randn(2, 0, 3), 2).shape == (2, 0, 3)


@layouts
def test_second_derivatives_and_transforms(native, layout):
    def penalised(function):
        firsts = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in firsts), leaves)

    def ours(x, weight, bias):
        return group_norm(x, 2, weight, bias, activation="silu")

    shapes = (2, 6, 3, 5), (6,), (6,)
    leaves = [LAYOUTS[layout](native.randn(*shape)).requires_grad_() for shape in shapes]
    expected = penalised(lambda x, w, b: F.silu(F.group_norm(x.contiguous(), 2, w, b)))
    assert_close(penalised(ours), expected, rtol=1e-3, atol=1e-3)
    assert native.calls["group_norm"] == 2  # forward, and the backward that makes no graph
    assert_close(torch.vmap(ours, (0, None, None))(leaves[0][None], *leaves[1:])[0], ours(*leaves))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_module(activation, jit, calls):
    ours, theirs = GroupNorm(2, 6, 0.1, activation=activation), nn.GroupNorm(2, 6, 0.1)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = last(torch.randn(5, 6, 4, 3))
    expected = F.silu(theirs(x)) if activation else theirs(x)
    shapes = [{0: torch.export.Dim("batch")}]
    for each in (
        pickle.loads(pickle.dumps(ours)),
        torch.fx.symbolic_trace(ours),
        torch.compile(ours, fullgraph=True, backend="aot_eager"),
        jit.script(ours),
        jit.trace(ours, x[:2], check_trace=False),
        torch.export.export(ours, (x[:3],), dynamic_shapes=shapes).module(),
    ):
        assert_close(each(x), expected, check_stride=True)
    assert calls["group_norm"] == 3 and ("silu" in repr(ours)) == bool(activation)


X = torch.ones(2, 6, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: group_norm(X, 4), ValueError, "num_groups is 4, expected a divisor of input's 6"),
        (lambda: group_norm(X[:, :5], 2), ValueError, "a divisor of input's 5 channels"),
        (lambda: group_norm(X, 0), ValueError, "num_groups is 0"),
        (lambda: group_norm(X, 2.0), TypeError, "num_groups is 2.0, expected an integer"),
        (lambda: group_norm(X[0, 0], 2), ValueError, r"shape \(4,\), expected \[batch, channels"),
        (lambda: group_norm(X, 2, X[0, 0]), ValueError, r"weight has shape \(4,\), expected \(6,"),
        (lambda: group_norm(X, 2, activation="gelu"), ValueError, "expected None or 'silu'"),
        (lambda: GroupNorm(2, 6, activation=F.silu), ValueError, "GroupNorm: activation is <f"),
    ],
)
def test_errors_when_warm(call, error, message):
    group_norm(X, 2), group_norm(X, 2, X[0, :, 0])
    with pytest.raises(error, match=message):
        call()
